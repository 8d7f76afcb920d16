"""Running a body on trees whose buffers are on several sets of devices."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Sharding

from paramtree._base.arrays import PyTree
from paramtree._base.devices import gather, move_each
from paramtree._base.offload import not_offloaded
from paramtree._base.shardings import Shardings, home_of, replicated
from paramtree._exec.program import Body, Columns, Program
from paramtree._layout.layout import Buffers, Layout
from paramtree._layout.masks import Mask
from paramtree._layout.picks import Picks

Merge = Callable[[jax.Array, jax.Array], jax.Array]


class ProgramPerDeviceSet:
    """A body as one program for each set of devices that the first tree is on.

    Each takes that tree's buffers there, and their partners from wherever they are. It traces the
    whole body, so every check has run before anything is donated. For the other buffers an update
    gets zeros, whose results JAX drops. A reduction gets abstract shapes, and leaves them out.

    Args:
        body: It writes no tree but the first, and combines only leaves of equal paths.
        layouts: Those of all trees.
        wanted: The shardings of the first tree, or of its new buffers.
        donate: Whether the written buffers are donated.
        merge: For a reduction, whose result is a dict: joins the values of two sets for one key.
    """

    def __init__(
        self,
        body: Body,
        layouts: Sequence[Layout],
        wanted: Shardings,
        *,
        donate: bool,
        merge: Merge | None,
    ) -> None:
        by_home: dict[Any, list[int]] = {}
        for i, sharding in enumerate(wanted):
            by_home.setdefault(home_of(sharding), []).append(i)
        self._merge, self._sets = merge, []
        for members in by_home.values():
            partners = [{i: i for i in members}]
            partners += [_find_partners(layout, layouts[0], members) for layout in layouts[1:]]
            sizes = (len(layout.groups) for layout in layouts)
            picks = list(map(Picks, map(list, partners), sizes))
            out = [] if merge else [picks[0].pick(wanted)]
            on_part = partial(_on_part, body, picks)
            program = Program(on_part, out, wanted[members[0]], donate=donate)
            self._sets.append((program, partners, picks[0]))

    def __call__(self, written: Columns, read: Columns, traced: PyTree, static: Any) -> Any:
        columns, n, results = [*written, *read], len(written), []
        types = tuple(tuple((x.shape, x.dtype) for x in column) for column in columns)
        for program, partners, picks in self._sets:
            here = [
                _move_beside([column[i] for i in pairs], [columns[0][i] for i in pairs.values()])
                for column, pairs in zip(columns, partners, strict=True)
            ]
            new, result = program(here[:n], here[n:], traced, (types, static))
            written = list(map(picks.put, written, new))
            results.append(result)
        if self._merge is None:
            return written, results[0]
        keys = sorted(set().union(*results))
        parts = {key: gather([r[key] for r in results if key in r]) for key in keys}
        return written, {key: reduce(self._merge, same) for key, same in parts.items()}


def _find_partners(layout: Layout, first: Layout, members: Sequence[int]) -> dict[int, int]:
    """For each buffer of `layout` that shares a path with these buffers of `first`, one of them."""
    paths = ((first.paths[i], buffer) for buffer in members for i in first.groups[buffer])
    return {layout.places[layout.index[p]][0]: buffer for p, buffer in paths if p in layout.index}


def _move_beside(arrays: Sequence[jax.Array], partners: Sequence[jax.Array]) -> Buffers:
    def destination(x: jax.Array, partner: jax.Array) -> Sharding | None:
        if home_of(x.sharding) == home_of(partner.sharding):
            return None
        like = not_offloaded if x.shape == partner.shape else replicated
        return like(partner.sharding)

    return move_each(arrays, list(map(destination, arrays, partners)))


def present(layout: Layout, buffers: Buffers) -> Mask:
    """In a reduction, the paths whose buffers are on the devices of this program."""
    return bytes(isinstance(buffers[place[0]], jax.Array) for place in layout.places)


def _on_part(
    body: Body, picks: Sequence[Picks], written: Columns, read: Columns, traced: PyTree, static: Any
) -> tuple[Columns, PyTree]:
    (types, static), n = static, len(written)
    absent: Any = jnp.zeros if written else jax.ShapeDtypeStruct
    columns = [
        part.put([absent(*kind) for kind in kinds], given)
        for part, kinds, given in zip(picks, types, [*written, *read], strict=True)
    ]
    new, result = body(columns[:n], columns[n:], traced, static)
    return list(map(picks[0].pick, new)), result
