"""The state of one call of a model, which all scopes of that call share."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from paramtree._base.arrays import Array, Shape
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


class Tap(NamedTuple):
    """A place where `probe` adds zeros to a watched value, to differentiate by them."""

    path: str
    depth: int  # How many `stack` axes a transform has mapped over there.


Taps = Mapping[Tap, Array]  # The zeros.


@dataclass(eq=False)
class Survey:
    """The shapes of the taps, which `probe` finds first. It compares as a `Recorder` does."""

    taps: dict[Tap, jax.ShapeDtypeStruct] = field(default_factory=dict)


@dataclass(eq=False)
class Recorder:
    """The variables that `specs` finds. They are no tracers, so inner transforms may add to them.

    It compares by identity. That keeps a `jit` inside the model from reusing an earlier pass's
    trace, in which nothing would be recorded.
    """

    specs: dict[str, Spec] = field(default_factory=dict)
    live: set[str] = field(default_factory=set)  # The parameters that an unfrozen scope has read.
    untrainable: set[str] = field(default_factory=set)
    deferred: list[Deferred] = field(default_factory=list)
    # A traced zero, while a pass computes operations on constants. Placeholders are made from it,
    # since plain zeros would be constants too, and the whole model would be computed.
    zero: Array | None = None

    def declare(self, path: str, spec: Spec) -> None:
        first = self.specs.setdefault(path, spec)
        is_same_kind = (STATE in first.tags) == (STATE in spec.tags)
        if first.shape != spec.shape or first.dtype != spec.dtype or not is_same_kind:
            raise StructureError(
                f"'{shorten(path)}' was created as {_describe(first)}, and is now asked for as "
                f"{_describe(spec)}.\n"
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
        """Zeros that stand for a variable while the model is traced."""
        if is_key(dtype):
            return jnp.zeros(shape, dtype)
        if self.zero is not None:
            return jnp.broadcast_to(self.zero.astype(dtype), shape)
        if not shape:
            return jnp.zeros((), dtype)
        # This traces about three times as fast as `jnp.zeros`, and runs for each read.
        return lax.broadcast(np.zeros((), dtype), shape)


def _describe(spec: Spec) -> str:
    kind = "state" if STATE in spec.tags else "a parameter"
    return f"{kind} of {spec.dtype} {spec.shape}"


@dataclass(frozen=True)
class Mode:
    """What kind of call this is. Inner runs inherit it, and it is a scope's static data."""

    writes: bool = True  # False under `apply`.
    init: Recorder | None = None  # Set under `specs` and `init`.
    watches: bool = False  # True under `probe`.
    survey: Survey | None = None  # Set in the first pass of `probe`.
    is_taken: bool = False  # True on the slices that `pt.take` gives of a stack.
    batch_axes: frozenset[Hashable] = frozenset()  # The Explicit mesh axes that split the data.


class Frame:
    """The variables that a call reads, and what it has written so far.

    Args:
        mode: The kind of call.
        params: The variables at its start.
        taps: Under `probe`, the zeros to add to watched values.
        live: Whether it takes writes. Otherwise it is a snapshot, as in a scope that JAX rebuilt.
        clock: How many writes the calls around it had made at its start.
        is_on_tree: Whether the call was given a tree, and not the scope of another call.
        bound: The paths that `with_state` was given. Inner runs see them, even outside their scope.
        wide: The float32 copies of the call around it.
    """

    def __init__(
        self,
        mode: Mode,
        params: Params,
        taps: Taps,
        *,
        live: bool,
        clock: int = 0,
        is_on_tree: bool = False,
        bound: frozenset[str] = frozenset(),
        wide: WideCopies | None = None,
    ) -> None:
        self.mode = mode
        self.params = params
        self.taps = taps
        self.is_on_tree = is_on_tree
        self.bound = bound
        self.wide = WideCopies(params) if wide is None else wide
        self._trace = current_trace() if live else None  # The one trace in which it takes writes.
        self.is_used = False  # Whether one of its scopes was asked for a name.
        self.state: dict[str, Array] = {}
        self.losses: dict[str, Array] = {}
        self.watched: dict[str, Array] = {}
        # The clock counts writes, so that `absorb` can tell those that an inner run did not see.
        self.clock = clock
        self.started_at = clock
        self.written_at: dict[str, int] = {}
        self.carried_at: int | None = None  # The time of the last `current_state`.

    def close(self) -> None:
        """Refuse later writes, which no result would hold."""
        self._trace = None

    def read(self, path: str) -> Array:
        return self.state[path] if path in self.state else self.params[path]

    def write(self, path: str, value: Array) -> None:
        # Under `apply` only `absorb` comes here, with state that no inner run could have assigned.
        if self.mode.writes:
            self.clock += 1
        self.state[path] = value
        self.written_at[path] = self.clock

    def current(self, prefix: str = "", also: Iterable[str] = ()) -> Params:
        """The variables below `prefix` and at the paths `also`, with all writes so far.

        The time grows only with the result, so many inner runs do not each pay for the whole tree.
        """
        if not prefix and not self.state:
            return self.params
        layout = flatten(self.params).layout
        others = (layout.index[path] for path in also if path in layout.index)
        chosen = sorted({*layout.under(prefix), *others})
        part = Layout((layout.paths[i] for i in chosen), (layout.tags[i] for i in chosen))
        return params_of(part, map(self.read, part.paths))

    def taps_below(self, prefix: str) -> Taps:
        return self._taps_by_scope.get(prefix, {}) if prefix else self.taps

    @cached_property
    def _taps_by_scope(self) -> dict[str, dict[Tap, Array]]:
        found: dict[str, dict[Tap, Array]] = {}
        for tap, zeros in self.taps.items():
            for scope in scopes([tap.path]):
                found.setdefault(scope, {})[tap] = zeros
        return found

    def check_writable(self, verb: str, path: str) -> None:
        if self._trace is None:
            cause = (
                "the scope was rebuilt by a JAX transform or by with_state, or its call has "
                "returned"
            )
        elif self._trace == current_trace():
            return
        else:
            cause = "it is inside an inner JAX transform"
        raise ScopeError(
            f"{verb} at '{shorten(path or '/')}' would be lost: {cause}.\n"
            "Call pt.run(fn, scope, ...) inside, pass its Result out through the transform, and "
            "give that to s.absorb(result)."
        )

    def check_not_taken(self, verb: str, path: str) -> None:
        """The slices from `take` come in any order, and their results do not say in which."""
        if self.mode.is_taken:
            raise ScopeError(
                f"{verb} at '{shorten(path)}' would go to other slices of the stack, because this "
                "scope is from pt.take.\n"
                "Run the whole stack, and take from its outputs. Or run these slices without state "
                "writes, as in mode 'eval', and watch only their outputs."
            )

    def add_loss(self, path: str, value: Array) -> None:
        self.losses[path] = self.losses[path] + value if path in self.losses else value

    def add_watched(self, path: str, value: Array) -> None:
        if path in self.watched:
            raise ScopeError(
                f"probe: '{shorten(path)}' is watched twice. Give each watch its own name."
            )
        self.watched[path] = value
