"""The routes outside a trace. A runner is made once for a body and its buffers' shardings."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding

from paramtree._base.shardings import beside, out_shardings, resident_on, staying_on
from paramtree._exec.operand import Shardings
from paramtree._exec.steps import moved, per_buffer
from paramtree._exec.tape import Tape
from paramtree._layout.layout import Buffers
from paramtree._layout.picks import Picks

Columns = Sequence[Buffers]

_MAX_SCALARS, _MAX_TAPES = 16, 8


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

    def __call__(self, written: Columns, read: Columns, extra: Any, static: Hashable) -> Any:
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
        # On a mesh, a program for each of the two ways would be compiled.
        keep = key in self._resident or isinstance(self._anchor, NamedSharding)
        if len(self._resident) >= _MAX_SCALARS:
            self._resident = {}
        resident = self._resident[key] = resident_on(self._anchor, scalar) if keep else None
        return scalar if resident is None else resident


class StepByStep:
    """The body's steps, each as a compiled call. Python runs it once for each set of shapes."""

    def __init__(self, body: Callable[..., Any], wanted: Sequence[Shardings], donate: bool) -> None:
        self._body, self._wanted, self._donate = body, wanted, donate
        self._tapes: list[tuple[Any, Tape]] = []

    def __call__(self, written: Columns, read: Columns, extra: Any, key: Any) -> Any:
        """`key` is the body's static argument, and the shapes and dtypes of the trees."""
        scalars, treedef = jax.tree.flatten(extra)
        scalars = [x if isinstance(x, jax.Array) else jax.device_put(x) for x in scalars]
        inputs = [*chain(*written, *read), *scalars]
        # The body has checked these, so on a replay nothing can fail after a donation.
        signature = key, [(x.sharding, jax.typeof(x)) for x in scalars], treedef
        for known, tape in self._tapes:
            if known == signature:
                return tape.replay(inputs)
        tape = Tape(self._donate)
        args = written, read, jax.tree.unflatten(treedef, scalars), key[0]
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
