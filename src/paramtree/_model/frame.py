"""The state of one call of a model, which all scopes of that call share."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp

from paramtree._base.arrays import Shape
from paramtree._base.dtypes import DType, is_key
from paramtree._base.errors import ScopeError, StructureError
from paramtree._base.messages import shorten
from paramtree._base.paths import scopes
from paramtree._base.tracing import current_trace
from paramtree._layout.layout import Layout
from paramtree._layout.tags import STATE, TRAINABLE
from paramtree._model.deferred import Deferred
from paramtree._model.wide import WideCopies
from paramtree._tree.flatten import flatten
from paramtree._tree.params import Params, params_of
from paramtree._tree.spec import Spec

# A watched path, and the number of `stack` axes around it.
Tap = tuple[str, int]


@dataclass(eq=False)
class Recorder:
    """What an abstract pass finds. It holds no tracer, so any inner transform may add to it.

    It compares by identity. That keeps a `jit` inside the model from reusing an earlier pass's
    trace, in which nothing would be recorded.
    """

    specs: dict[str, Spec] = field(default_factory=dict)
    live: set[str] = field(default_factory=set)  # The parameters that an unfrozen scope has read.
    untrainable: set[str] = field(default_factory=set)
    deferred: list[Deferred] = field(default_factory=list)
    taps: dict[Tap, jax.ShapeDtypeStruct] = field(default_factory=dict)
    # An abstract zero, for the length of a pass in which operations on constants are computed.
    zero: Any = None

    def declare(self, path: str, spec: Spec) -> None:
        first = self.specs.setdefault(path, spec)
        if (first.shape, first.dtype, STATE in first.tags) != (
            spec.shape,
            spec.dtype,
            STATE in spec.tags,
        ):
            a, b = (
                f"{'state' if STATE in s.tags else 'a parameter'} of {s.dtype} {s.shape}"
                for s in (first, spec)
            )
            raise StructureError(
                f"'{shorten(path)}' was created as {a}, and is now asked for as {b}.\n"
                "The same path is the same variable: give each layer a scope of its own, s / "
                "'name'."
            )

    def final_specs(self) -> dict[str, Spec]:
        """`specs` with the tag `trainable`, which is known only after the last read."""
        trained = self.live - self.untrainable
        return {
            path: replace(spec, tags=spec.tags | {TRAINABLE}) if path in trained else spec
            for path, spec in self.specs.items()
        }

    def placeholder(self, shape: Shape, dtype: DType) -> jax.Array:
        if self.zero is None or is_key(dtype):
            return jnp.zeros(shape, dtype)
        return jnp.broadcast_to(self.zero.astype(dtype), shape)


@dataclass(frozen=True)
class Mode:
    """What kind of call this is. Inner runs inherit it, and it is a scope's static data."""

    writes: bool = True  # False under `apply`.
    init: Recorder | None = None
    probe: Recorder | bool = False  # A recorder in the pass that finds the watched shapes.
    batch_axes: frozenset[Any] = frozenset()  # The Explicit mesh axes that split the arguments.


class Frame:
    """The variables that a call reads, and what it has written so far.

    A frame that is not `live` is a read-only snapshot, as inside a scope that JAX has rebuilt.
    """

    def __init__(
        self, mode: Mode, params: Params, taps: Mapping[Tap, Any], live: bool, clock: int = 0
    ) -> None:
        self.mode, self.params, self.taps = mode, params, taps
        self.trace = current_trace() if live else None
        self.bound: frozenset[str] = frozenset()  # The paths that `with_state` was given.
        self.wide = WideCopies(params)
        self.is_used = False  # Whether one of its scopes was asked for a name.
        self.state: dict[str, Any] = {}
        self.losses: dict[str, Any] = {}
        self.watched: dict[str, Any] = {}
        # The clock counts writes, so that `absorb` can tell those that an inner run did not see.
        self.started = self.clock = clock
        self.written_at: dict[str, int] = {}
        self.carried_at: int | None = None  # The time of the last `current_state`.

    def read(self, path: str) -> Any:
        return self.state[path] if path in self.state else self.params[path]

    def write(self, path: str, value: Any) -> None:
        self.clock += self.mode.writes
        self.state[path], self.written_at[path] = value, self.clock

    def current(self, prefix: str = "", also: Iterable[str] = ()) -> Params:
        """The variables below `prefix` and at the paths `also`, with all writes so far.

        It costs what it holds, so a model's many inner runs do not each pay for the whole tree.
        """
        if not prefix and not self.state:
            return self.params
        layout = flatten(self.params).layout
        others = (layout.index[path] for path in also if path in layout.index)
        chosen = sorted({*layout.under(prefix), *others})
        part = Layout((layout.paths[i] for i in chosen), (layout.tags[i] for i in chosen))
        return params_of(part, map(self.read, part.paths))

    def taps_below(self, prefix: str) -> Mapping[Tap, Any]:
        return self._taps_by_scope.get(prefix, {}) if prefix else self.taps

    @cached_property
    def _taps_by_scope(self) -> dict[str, dict[Tap, Any]]:
        found: dict[str, dict[Tap, Any]] = {}
        for (path, depth), zero in self.taps.items():
            for scope in scopes([path]):
                found.setdefault(scope, {})[path, depth] = zero
        return found

    def check_writable(self, verb: str, path: str) -> None:
        if self.trace is not None and self.trace == current_trace():
            return
        cause = (
            "the scope was rebuilt by a JAX transform or by with_state, or its call has returned"
            if self.trace is None
            else "it is inside an inner JAX transform"
        )
        raise ScopeError(
            f"{verb} at '{shorten(path or '/')}' would be lost: {cause}.\n"
            "Call pt.run(fn, scope, ...) inside, pass its Result out through the transform, and "
            "give that to s.absorb(result)."
        )

    def add_loss(self, path: str, value: Any) -> None:
        self.losses[path] = self.losses[path] + value if path in self.losses else value

    def add_watched(self, path: str, value: Any) -> None:
        if path in self.watched:
            raise ScopeError(
                f"probe: '{shorten(path)}' is watched twice. Give each watch its own name."
            )
        self.watched[path] = value
