"""A runner for each route. It is made once for a body and its buffers' shardings."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding

from paramtree._base.devices import beside, out_shardings, resident_on, staying_on
from paramtree._exec.operand import Operand, Shardings
from paramtree._exec.steps import moved, per_buffer
from paramtree._exec.tape import Tape
from paramtree._layout.layout import Buffers, Picks

Columns = Sequence[Buffers]
# It takes the arguments of a body, and then the trees that the buffers are from.
Runner = Callable[[Columns, Columns, Any, Any, Sequence[Operand[Any]]], Any]

_MAX_SCALARS, _MAX_TAPES = 16, 8


class Inline:
    """The body as part of the caller's trace. JAX traces it once for each set of shapes."""

    def __init__(self, body: Callable[..., Any]) -> None:
        self._program = jax.jit(body, static_argnums=3)

    def __call__(self, written: Columns, read: Columns, extra: Any, static: Any, _: Any) -> Any:
        return self._program(written, read, extra, static)


class OneProgram:
    """The whole body as one compiled call.

    Args:
        body: What to trace.
        wanted: For each written tree, the shardings of its new buffers.
        anchor: For work of our own, where it runs. With users' code, JAX decides.
        donate: Whether the written buffers are donated.
    """

    def __init__(
        self,
        body: Callable[..., Any],
        wanted: Sequence[Shardings],
        anchor: Sharding | None,
        donate: bool,
    ) -> None:
        out = out_shardings([*chain(*wanted)])
        program = jax.jit(
            body,
            static_argnums=3,
            donate_argnums=0 if donate else (),
            out_shardings=(out and _grouped_like(out, wanted), None),
            # `copy` never reads the buffers that it is donated, or that give it a device.
            # Not for users' code: with this, JAX 0.12 holds on to what a function closes over.
            keep_unused=anchor is not None,
        )
        self._program, self._anchor = staying_on(anchor, program), anchor
        self._resident: dict[Any, Any] = {}

    def __call__(self, written: Columns, read: Columns, extra: Any, static: Any, _: Any) -> Any:
        if self._anchor is not None:
            extra = [x if x is None else self._near(x) for x in extra]
        return self._program(written, read, extra, static)

    def _near(self, scalar: Any) -> Any:
        """`scalar` as the program takes it best."""
        if type(scalar) is not float and type(scalar) is not np.int32:
            return beside(scalar, self._anchor)
        key = (type(scalar), scalar)
        resident = self._resident.get(key)
        if resident is not None:
            return resident
        # Sending a scalar along costs a tenth of a small update, and `device_put` a whole one. So
        # one is kept on the device from its second call on, which a schedule's value never sees.
        # On a mesh it is kept at once, or a program would be compiled for each of the two ways.
        on_mesh, is_repeated = isinstance(self._anchor, NamedSharding), key in self._resident
        resident = resident_on(self._anchor, scalar) if on_mesh or is_repeated else None
        if resident is not None and resident.committed and not on_mesh:
            resident = None  # A mesh in the context has taken it, and may be gone at the next call.
        if len(self._resident) >= _MAX_SCALARS:
            self._resident = {}
        self._resident[key] = resident
        return scalar if resident is None else resident


class StepByStep:
    """The body's steps, each as a compiled call. Python runs it once for each set of shapes."""

    def __init__(self, body: Callable[..., Any], wanted: Sequence[Shardings], donate: bool) -> None:
        self._body, self._wanted, self._donate = body, wanted, donate
        self._tapes: list[tuple[Any, Tape]] = []

    def __call__(
        self,
        written: Columns,
        read: Columns,
        extra: Any,
        static: Any,
        trees: Sequence[Operand[Any]],
    ) -> Any:
        scalars, treedef = jax.tree.flatten(extra)
        scalars = [x if isinstance(x, jax.Array) else jax.device_put(x) for x in scalars]
        inputs = [*chain(*written, *read), *scalars]
        # The body has checked these, so on a replay nothing can fail after a donation.
        types = [tree.types or tree.read_types() for tree in trees]
        types += [(x.sharding, jax.typeof(x)) for x in scalars]
        signature = types, treedef, static, jax.sharding.get_mesh()
        for known, tape in self._tapes:
            if known == signature:
                return tape.replay(inputs)
        tape = Tape(self._donate)
        args = written, read, jax.tree.unflatten(treedef, scalars), static
        result = tape.record(partial(self._settled, inputs, *args), inputs)
        if tape.can_replay:
            self._tapes = [(signature, tape), *self._tapes][:_MAX_TAPES]
        return result

    def _settled(self, inputs: list[Any], *args: Any) -> Any:
        """The body's results as one program would give them: in new buffers, where they belong."""
        leaves, treedef = jax.tree.flatten(self._body(*args))
        given = set(map(id, inputs))
        passed_on = Picks([i for i, x in enumerate(leaves) if id(x) in given], len(leaves))
        if old := passed_on.pick(leaves):
            leaves = list(passed_on.put(leaves, *per_buffer(_copy, [None] * len(old), [old])))
        new, result = jax.tree.unflatten(treedef, leaves)
        buffers, wanted = [*chain(*new)], chain(*self._wanted)
        strays = [None if x.sharding == s else s for x, s in zip(buffers, wanted, strict=True)]
        return _grouped_like(moved(buffers, strays), new), result


def _copy(mode: None, position: Any, x: Any) -> tuple[Any]:
    return (x.copy(),)


def _grouped_like(items: Sequence[Any], groups: Columns) -> list[Buffers]:
    rest = iter(items)
    return [tuple([next(rest) for _ in group]) for group in groups]
