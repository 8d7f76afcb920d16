"""Compiling a body for the devices that its buffers are on."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, Protocol

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding

from paramtree._base.arrays import PyTree
from paramtree._base.axes import split_like
from paramtree._base.devices import keep_on, make_resident, move_beside
from paramtree._base.mapped import vary_like
from paramtree._base.offload import to_device_memory, to_memory_of
from paramtree._base.shardings import Shardings, out_shardings
from paramtree._layout.layout import CACHE_SIZE, Buffers

Columns = Sequence[Buffers]  # The buffers of each of several trees.


class Body(Protocol):
    def __call__(
        self, written: Columns, read: Columns, traced: PyTree, static: Any, /
    ) -> tuple[Columns, PyTree]:
        """Compute new buffers for the `written` trees, and any other result."""


def keep_placement(body: Body, *, has_user_code: bool = False) -> Body:
    """Wrap `body`, so that its new buffers are split, vary and are stored as the old ones."""

    def like(x: jax.Array, old: jax.Array) -> Any:
        return to_memory_of(vary_like(split_like(x, old), old), old)

    def run(written: Columns, read: Columns, traced: PyTree, static: Any) -> tuple[Columns, PyTree]:
        traced = traced if has_user_code else to_device_memory(traced)
        new, result = body(to_device_memory(written), to_device_memory(read), traced, static)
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
        out = iter(out_shardings([*chain(*wanted)]) or ())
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
        self._program, self._anchor = keep_on(anchor, program), anchor
        self._resident: dict[Any, jax.Array | None] = {}

    def __call__(self, written: Columns, read: Columns, traced: PyTree, static: Any) -> Any:
        if self._anchor is not None:
            traced = [x if x is None else self._bring(x) for x in traced]
        return self._program(written, read, traced, static)

    def _bring(self, scalar: Any) -> Any:
        """Give `scalar` the form that the program takes best."""
        if type(scalar) is not float and type(scalar) is not np.int32:
            return move_beside(scalar, self._anchor)
        key = (type(scalar), scalar)
        resident = self._resident.get(key)
        if resident is not None:
            return resident
        # Sending a scalar along costs a tenth of a small update, and `device_put` a whole one. So
        # one is kept on the device from its second call on, which a schedule's value never sees.
        # On a mesh it is kept at once, or a program would be compiled for each of the two ways.
        on_mesh, is_repeated = isinstance(self._anchor, NamedSharding), key in self._resident
        resident = make_resident(self._anchor, scalar) if on_mesh or is_repeated else None
        if resident is not None and resident.committed and not on_mesh:
            resident = None  # A mesh in the context has taken it, and may be gone at the next call.
        if len(self._resident) >= CACHE_SIZE:
            self._resident = {}
        self._resident[key] = resident
        return scalar if resident is None else resident
