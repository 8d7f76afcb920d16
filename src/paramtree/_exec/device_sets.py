"""Running a body on trees whose buffers are on several sets of devices."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Sharding

from paramtree._base.arrays import Array, ArrayType
from paramtree._base.devices import gather, move_each
from paramtree._base.errors import PlacementError
from paramtree._base.messages import listing
from paramtree._base.offload import not_offloaded
from paramtree._base.shardings import Shardings, home_of, replicated
from paramtree._exec.program import Body, Columns, Outputs, Program, Scalars
from paramtree._layout.layout import Buffers, Layout
from paramtree._layout.masks import Mask
from paramtree._layout.picks import Picks
from paramtree._layout.scopes import SAME_PATHS, Scopes

Merge = Callable[[Array, Array], Array]


class Partners(NamedTuple):
    """Which leaves a body combines with each leaf of the first tree."""

    scopes: Scopes
    is_one_tree: bool  # Whether the source is that tree, so that some may be in written buffers.


EQUAL_PATHS = Partners(SAME_PATHS, is_one_tree=False)


class _DeviceSet(NamedTuple):
    program: Program
    members: Picks  # The buffers of the first tree that are here.
    # For each tree, from the positions of the buffers that are needed here to their partners'.
    partners: list[dict[int, int]]


class _Static(NamedTuple):
    types: tuple[tuple[ArrayType, ...], ...]  # Of all buffers of each tree, here or not.
    of_body: Hashable


class ProgramPerDeviceSet:
    """A body as one program for each set of devices that the first tree is on.

    Each takes that tree's buffers there, and their partners from wherever they are. It traces the
    whole body, so every check has run before anything is donated. For the other buffers an update
    gets zeros, whose results JAX drops. A reduction gets abstract shapes, and leaves them out.

    Args:
        body: It writes no tree but the first, and combines a leaf only with its partners.
        layouts: Those of all trees.
        wanted: The shardings of the first tree, or of its new buffers.
        pairing: Says which those partners are.
        donate: Whether the written buffers are donated.
        merge: For a reduction, whose result is a dict: joins the values of two sets for one key.
    """

    def __init__(
        self,
        body: Body,
        layouts: Sequence[Layout],
        wanted: Shardings,
        pairing: Partners,
        *,
        donate: bool = False,
        merge: Merge | None = None,
    ) -> None:
        by_home: dict[Hashable, list[int]] = {}
        for i, sharding in enumerate(wanted):
            by_home.setdefault(home_of(sharding), []).append(i)
        first, *others = layouts
        self._merge = merge
        self._sets: list[_DeviceSet] = []
        for members in by_home.values():
            if pairing.is_one_tree:
                _check_partners_are_here(first, members, pairing.scopes)
            partners = [{i: i for i in members}]
            partners += [_find_partners(other, first, members, pairing.scopes) for other in others]
            pairs = zip(partners, layouts, strict=True)
            picks = [Picks(list(needed), len(layout.groups)) for needed, layout in pairs]
            out = [] if merge else [picks[0].pick(wanted)]
            anchor = wanted[members[0]]
            program = Program(partial(_on_part, body, picks), out, anchor, donate=donate)
            self._sets.append(_DeviceSet(program, picks[0], partners))

    def __call__(
        self, written: Columns, read: Columns, scalars: Scalars, static: Hashable
    ) -> Outputs:
        columns = [*written, *read]
        first = columns[0]
        n = len(written)
        types = tuple(tuple(ArrayType(x.shape, x.dtype) for x in column) for column in columns)
        results = []
        for program, members, partners in self._sets:
            here = [
                _move_beside([column[i] for i in pairs], [first[i] for i in pairs.values()])
                for column, pairs in zip(columns, partners, strict=True)
            ]
            new, result = program(here[:n], here[n:], scalars, _Static(types, static))
            written = list(map(members.put, written, new))
            results.append(result)
        if self._merge is None:
            return written, results[0]
        merged = {}
        for name in sorted(set().union(*results)):
            parts = gather([result[name] for result in results if name in result])
            merged[name] = reduce(self._merge, parts)
        return written, merged


def _find_partners(
    layout: Layout, first: Layout, members: Sequence[int], scopes: Scopes
) -> dict[int, int]:
    """Map each buffer of `layout` that has a partner of one of `members` of `first` to that."""
    partners = {}
    for member in members:
        for i in first.groups[member]:
            path = scopes.partner(first.paths[i])
            if path in layout.index:
                partners[layout.places[layout.index[path]].buffer] = member
    return partners


def _check_partners_are_here(layout: Layout, members: Sequence[int], scopes: Scopes) -> None:
    """A partner that another program rewrites may be gone before this one has read it."""
    away = _find_partners(layout, layout, members, scopes).keys() - set(members)
    if away:
        headline = "With scopes=, these leaves are both written and read, from other devices."
        rows = [layout.buffer_names[buffer] for buffer in sorted(away)]
        raise PlacementError(listing(headline, rows, "Pass source=pt.clone(tree)."))


def _move_beside(arrays: Sequence[Array], partners: Sequence[Array]) -> Buffers:
    def destination(x: Array, partner: Array) -> Sharding | None:
        if home_of(x.sharding) == home_of(partner.sharding):
            return None
        if x.shape == partner.shape:
            return not_offloaded(partner.sharding)
        return replicated(partner.sharding)

    return move_each(arrays, list(map(destination, arrays, partners)))


def present(layout: Layout, buffers: Buffers) -> Mask:
    """In a reduction, the paths whose buffers are on the devices of this program."""
    return bytes(isinstance(buffers[place.buffer], jax.Array) for place in layout.places)


def _on_part(
    body: Body,
    picks: Sequence[Picks],
    written: Columns,
    read: Columns,
    scalars: Scalars,
    static: _Static,
) -> Outputs:
    """Run `body` on the buffers of one set, with stand-ins for all others."""
    stand_in: Callable[..., Any] = jnp.zeros if written else jax.ShapeDtypeStruct
    columns = [
        part.put([stand_in(shape, dtype) for shape, dtype in types], given)
        for part, types, given in zip(picks, static.types, [*written, *read], strict=True)
    ]
    n = len(written)
    new, result = body(columns[:n], columns[n:], scalars, static.of_body)
    return list(map(picks[0].pick, new)), result
