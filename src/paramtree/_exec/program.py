"""Compiling a body for the devices that its buffers are on."""

import traceback
from collections.abc import Hashable, Sequence
from itertools import chain, islice
from typing import Any, Protocol

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding

from paramtree._base.arrays import Array, PyTree
from paramtree._base.axes import split_like
from paramtree._base.devices import keep_on, make_resident, move_beside
from paramtree._base.errors import ParamtreeError
from paramtree._base.mapped import vary_like
from paramtree._base.offload import to_device_memory, to_memory_of
from paramtree._base.shardings import Shardings, out_shardings
from paramtree._layout.layout import CACHE_SIZE, Buffers

Columns = Sequence[Buffers]  # The buffers of each of several trees.
Scalars = Sequence[Any]  # Numbers, keys and other small arrays, or `None` for one that is absent.
Outputs = tuple[Columns, PyTree]  # The new buffers of the written trees, and any other result.
# The types in which a rate, a step or an index, and a condition come from the host.
HOST_SCALARS = (float, np.int32, np.bool_)


class Body(Protocol):
    def __call__(
        self, written: Columns, read: Columns, operands: PyTree, static: Any, /
    ) -> Outputs:
        """The form in which every kind of job is compiled. JAX traces all but `static`."""


def keep_placement(body: Body, *, keep_split: bool = True) -> Body:
    """Wrap `body`, so that its new buffers are split, vary and are stored as the old ones."""

    def like(new: Array, old: Array) -> Array:
        if keep_split:
            new = split_like(new, old)
        return to_memory_of(vary_like(new, old), old)

    def run(written: Columns, read: Columns, operands: PyTree, static: Hashable) -> Outputs:
        columns, result = _trace(body, written, read, operands, static)
        pairs = zip(columns, written, strict=True)
        return [tuple(map(like, new, old)) for new, old in pairs], result

    return run


def _trace(
    body: Body, written: Columns, read: Columns, operands: PyTree, static: Hashable
) -> Outputs:
    """`is_from_body` looks for this function in a traceback."""
    return body(to_device_memory(written), to_device_memory(read), operands, static)


def is_from_body(error: Exception) -> bool:
    """Whether `error` is ours or was raised while JAX traced a body, and so is no refusal."""
    frames = traceback.walk_tb(error.__traceback__)
    return isinstance(error, ParamtreeError) or any(f.f_code is _trace.__code__ for f, _ in frames)


def with_operands_on_device(body: Body) -> Body:
    """Wrap `body`, so that it can compute with operands that are offloaded."""

    def run(written: Columns, read: Columns, operands: PyTree, static: Hashable) -> Outputs:
        return body(written, read, to_device_memory(operands), static)

    return run


def compile_body(
    body: Body, wanted: Sequence[Shardings], *, donate: bool, keep_unused: bool
) -> Body:
    """Jit `body`. `wanted` has the shardings of the new buffers of each written tree."""
    by_tree = None
    if shardings := out_shardings([*chain(*wanted)]):
        remaining = iter(shardings)
        by_tree = [tuple(islice(remaining, len(tree))) for tree in wanted]
    compiled: Body = jax.jit(
        body,
        static_argnums=3,
        donate_argnums=0 if donate else (),
        out_shardings=(by_tree, None),
        keep_unused=keep_unused,
    )
    return compiled


class Program:
    """A body of our own as one compiled call. Its operands are scalars, which it brings along.

    Args:
        body: What to trace.
        wanted: For each written tree, the shardings of its new buffers.
        anchor: Where it runs.
        donate: Whether the written buffers are donated.
    """

    def __init__(
        self, body: Body, wanted: Sequence[Shardings], anchor: Sharding | None, *, donate: bool
    ) -> None:
        # `copy` never reads its target, whose buffers must still be donated and give the device.
        compiled = compile_body(body, wanted, donate=donate, keep_unused=bool(wanted))
        self._compiled = keep_on(anchor, compiled)
        self._anchor = anchor
        # The scalars seen so far, each with its copy on the device once it has one.
        self._resident: dict[object, Array | None] = {}

    def __call__(
        self, written: Columns, read: Columns, scalars: Scalars, static: Hashable
    ) -> Outputs:
        if self._anchor is not None:
            scalars = [x if x is None else self._bring(x, self._anchor) for x in scalars]
        return self._compiled(written, read, scalars, static)

    def _bring(self, scalar: object, anchor: Sharding) -> object:
        """Give `scalar` the form that the program takes best."""
        if type(scalar) not in HOST_SCALARS:
            return move_beside(scalar, anchor)
        key = (type(scalar), scalar)
        resident = self._resident.get(key)
        if resident is not None:
            return resident
        # Sending a scalar along costs a tenth of a small update, and `device_put` a whole one. So
        # a scalar is kept on the device from its second call on, and a schedule's values never are.
        # On a mesh it is kept at once, or a program would be compiled for each of the two ways.
        if isinstance(anchor, NamedSharding):
            resident = make_resident(anchor, scalar)
        elif key in self._resident:
            resident = make_resident(anchor, scalar)
            if resident.committed:  # A mesh in the context has taken it, and may be gone next time.
                resident = None
        if len(self._resident) >= CACHE_SIZE:
            self._resident = {}
        self._resident[key] = resident
        return scalar if resident is None else resident
