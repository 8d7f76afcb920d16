"""Compiling a body for the devices that its buffers are on."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import chain
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, Sharding

from paramtree._base import devices
from paramtree._base.arrays import PyTree
from paramtree._base.axes import split_like
from paramtree._base.devices import Shardings
from paramtree._base.mapped import vary_like
from paramtree._layout.layout import CACHE_SIZE, Buffers, Layout, Mask, Picks

Columns = Sequence[Buffers]  # The buffers of each of several trees.
Merge = Callable[[jax.Array, jax.Array], jax.Array]


class Body(Protocol):
    def __call__(
        self, written: Columns, read: Columns, traced: PyTree, static: Any, /
    ) -> tuple[Columns, PyTree]:
        """Compute new buffers for the `written` trees, and any other result."""


def keep_placement(body: Body, *, has_user_code: bool = False) -> Body:
    """Wrap `body`, so that its new buffers are split, vary and are stored as the old ones."""

    def like(x: jax.Array, old: jax.Array) -> Any:
        return devices.to_memory_of(vary_like(split_like(x, old), old), old)

    def run(written: Columns, read: Columns, traced: PyTree, static: Any) -> tuple[Columns, PyTree]:
        traced = traced if has_user_code else devices.to_device_memory(traced)
        new, result = body(
            devices.to_device_memory(written), devices.to_device_memory(read), traced, static
        )
        return [tuple(map(like, *pair)) for pair in zip(new, written, strict=True)], result

    return run


class Program:
    """A body as one compiled call.

    Args:
        body: What to trace.
        wanted: For each written tree, the shardings of its new buffers.
        anchor: For work of our own, where it runs. With users' code, JAX decides.
        donate: Whether the written buffers are donated.
    """

    def __init__(
        self, body: Body, wanted: Sequence[Shardings], anchor: Sharding | None, *, donate: bool
    ) -> None:
        out = iter(devices.out_shardings([*chain(*wanted)]) or ())
        grouped = [tuple(s for _, s in zip(tree, out, strict=False)) for tree in wanted]
        program = jax.jit(
            body,
            static_argnums=3,
            donate_argnums=0 if donate else (),
            out_shardings=(grouped if any(grouped) else None, None),
            # `copy` never reads the buffers that it is donated, or that give it a device.
            # Not for users' code: with this, JAX 0.12 holds on to what a function closes over.
            keep_unused=anchor is not None and bool(wanted),
        )
        self._program, self._anchor = devices.keep_on(anchor, program), anchor
        self._resident: dict[Any, jax.Array | None] = {}

    def __call__(self, written: Columns, read: Columns, traced: PyTree, static: Any) -> Any:
        if self._anchor is not None:
            traced = [x if x is None else self._bring(x) for x in traced]
        return self._program(written, read, traced, static)

    def _bring(self, scalar: Any) -> Any:
        """Give `scalar` the form that the program takes best."""
        if type(scalar) is not float and type(scalar) is not np.int32:
            return devices.move_beside(scalar, self._anchor)
        key = (type(scalar), scalar)
        resident = self._resident.get(key)
        if resident is not None:
            return resident
        # Sending a scalar along costs a tenth of a small update, and `device_put` a whole one. So
        # one is kept on the device from its second call on, which a schedule's value never sees.
        # On a mesh it is kept at once, or a program would be compiled for each of the two ways.
        on_mesh, is_repeated = isinstance(self._anchor, NamedSharding), key in self._resident
        resident = devices.make_resident(self._anchor, scalar) if on_mesh or is_repeated else None
        if resident is not None and resident.committed and not on_mesh:
            resident = None  # A mesh in the context has taken it, and may be gone at the next call.
        if len(self._resident) >= CACHE_SIZE:
            self._resident = {}
        self._resident[key] = resident
        return scalar if resident is None else resident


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
            by_home.setdefault(devices.home_of(sharding), []).append(i)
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
        parts = {key: devices.gather([r[key] for r in results if key in r]) for key in keys}
        return written, {key: reduce(self._merge, same) for key, same in parts.items()}


def _find_partners(layout: Layout, first: Layout, members: Sequence[int]) -> dict[int, int]:
    """For each buffer of `layout` that shares a path with these buffers of `first`, one of them."""
    paths = ((first.paths[i], buffer) for buffer in members for i in first.groups[buffer])
    return {layout.places[layout.index[p]][0]: buffer for p, buffer in paths if p in layout.index}


def _move_beside(arrays: Sequence[jax.Array], partners: Sequence[jax.Array]) -> Buffers:
    def destination(x: jax.Array, partner: jax.Array) -> Sharding | None:
        if devices.home_of(x.sharding) == devices.home_of(partner.sharding):
            return None
        like = devices.not_offloaded if x.shape == partner.shape else devices.replicated
        return like(partner.sharding)

    return devices.move_each(arrays, list(map(destination, arrays, partners)))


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
