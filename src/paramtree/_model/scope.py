"""`Scope`: the first argument of a model."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from paramtree._base.arrays import (
    Array,
    PyTree,
    Shape,
    as_array,
    cast,
    is_python_number,
    shape_of,
    to_host,
)
from paramtree._base.axes import gather_along, split_like
from paramtree._base.dtypes import DType, canonical, castable, holds, is_floating, is_key
from paramtree._base.errors import (
    ArgumentError,
    ArgumentTypeError,
    PathError,
    ScopeError,
    StructureError,
)
from paramtree._base.messages import shorten, some, suggest
from paramtree._base.paths import check_path, join
from paramtree._base.public import Public
from paramtree._base.tracing import is_tracer
from paramtree._exec.overflow import check_cast
from paramtree._layout.pairing import transpose_hint
from paramtree._layout.selectors import IS_STATE
from paramtree._layout.tags import STATE, TRAINABLE, Tags, tag_set
from paramtree._model.deferred import Deferred
from paramtree._model.frame import Frame, Mode, Recorder, Tap, Taps
from paramtree._model.materialize import Stacked
from paramtree._model.result import Result
from paramtree._tree.flatten import flatten
from paramtree._tree.keys import ROOT
from paramtree._tree.node import Key
from paramtree._tree.params import Params
from paramtree._tree.sliceable import Sliceable
from paramtree._tree.spec import Initializer, Spec, as_shape

T = TypeVar("T")
_STATE_TAGS = Tags([STATE])
_CARRY_IT = (
    "State that is shared over time goes in the carry: start from s.current_state(), "
    "bind it with s.with_state(state), and end with s.absorb(results, state=final)."
)


class _Static(NamedTuple):
    """The static pytree data of a scope."""

    mode: Mode
    clock: int
    prefix: str
    frozen: bool
    stack: Shape


_Children = tuple[Params, Taps, Array | None]  # The variables, the taps and the marker.


@dataclass(frozen=True, eq=False, repr=False)
class Scope(Sliceable, metaclass=Public):
    """A model's view of its variables, below one path. `init`, `apply` and `run` make the first.

    A scope is a pytree of the leaves below it, by their full paths, so it can be an argument of
    any JAX transform. Reads work anywhere. A write from inside an inner transform raises: see
    `absorb`.

    Examples:
        >>> def model(s, x):
        ...     return x @ (s / "fc").param("w", (3, 2), pt.initializers.ones())
        >>> list(pt.init(model, jax.random.key(0), jnp.ones(3)))
        ['fc/w']
    """

    _frame: Frame
    _prefix: str = ""
    _frozen: bool = False
    _gathers: bool = True  # Whether a read gathers over the Explicit axes that split the batch.
    _stack: Shape = ()  # The size of each `stack` above this scope, the outermost first.
    # An array whose shape is the stack axes that no transform has mapped over yet. It also gives
    # `scan` and `vmap` a length during init, when there are no other leaves.
    _marker: Array | None = None

    @property
    def path(self) -> str:
        """This scope's full path. It is empty at the root."""
        return self._prefix

    def __repr__(self) -> str:
        return f"Scope('{shorten(self._prefix)}')"

    def __truediv__(self, name: str) -> "Scope":
        """The child scope `name`."""
        return replace(self, _prefix=self._path(name))

    def frozen(self) -> "Scope":
        """This scope, read without gradient. What only frozen scopes read is not trainable."""
        return replace(self, _frozen=True)

    def stack(self, name: str, n: int) -> "Scope":
        """The child scope `name`, whose variables have a leading axis of `n`.

        Give it to `lax.scan` for layers, or to `jax.vmap` for an ensemble. Each slice is
        initialized as a variable of its own.
        """
        if not isinstance(n, (int, np.integer)) or n < 1:
            raise ArgumentError(
                f"stack at '{shorten(self._path(name))}': n is an int of 1 or more, not {n!r}."
            )
        # It is a JAX array, since a NumPy array cannot be indexed by a tracer.
        marker = jnp.zeros((*shape_of(self._marker), n), jnp.float32)
        return replace(self / name, _stack=(*self._stack, int(n)), _marker=marker)

    def param(
        self,
        name: str,
        shape: int | Iterable[int],
        init: Initializer,
        *,
        dtype: DTypeLike = jnp.float32,
        trainable: bool = True,
        tags: str | Iterable[str] = (),
    ) -> jax.Array:
        """Get or create a parameter. The same path is the same variable.

        The first call gives the initializer and `tags`. Once the variable exists, its stored
        dtype and tags rule, so a cast or frozen tree still runs.

        Args:
            name: Its path below this scope. It may have several segments.
            shape: Python ints. Under `stack`, the shape of one slice.
            init: A function `(key, shape, dtype) -> array`, as in `pt.initializers`. It runs after
                the model has returned, so it cannot depend on the inputs' values.
            dtype: The dtype that it is created in. Nothing is cast when it is read.
            trainable: Whether it gets the tag `trainable`. `False` on any read wins. One that is
                not floating, or that only frozen scopes read, never gets it.
            tags: More tags, such as `"regularizable"`.

        Returns:
            The tree's array at this path. While `pt.init` traces the model, a placeholder of that
                shape and dtype.

        Raises:
            PathError: If the tree that the model runs on lacks the path.
            StructureError: If the tree has it in another shape.
        """
        other_tags = tag_set(tags) - {TRAINABLE}
        recorder = self._frame.mode.init
        if recorder is not None:
            can_train = trainable and is_floating(canonical(dtype)) and STATE not in other_tags
            if not can_train:
                recorder.untrainable.add(self._path(name))
            elif not self._frozen:
                recorder.live.add(self._path(name))
        return self._variable(name, shape, init, dtype, other_tags)

    def state(
        self,
        name: str,
        shape: int | Iterable[int],
        init: Initializer,
        *,
        dtype: DTypeLike = jnp.float32,
    ) -> jax.Array:
        """Get or create a variable that `assign` writes, and no optimizer trains.

        Args:
            name: Its path below this scope. It may have several segments.
            shape: As for `param`.
            init: As for `param`.
            dtype: The dtype that it is created in. `assign` keeps the variable's dtype.

        Returns:
            What `assign` last wrote in this run, or else the tree's array. Its one tag is `state`.
        """
        return self._variable(name, shape, init, dtype, _STATE_TAGS)

    def assign(self, name: str, value: ArrayLike) -> None:
        """Write a `state` variable. Later reads see the value, and no gradient passes."""
        path = self._path(name)
        if not self._frame.mode.writes:
            raise ScopeError(
                f"assign at '{shorten(path)}' would be lost, because pt.apply returns only the "
                "output.\n"
                "Use pt.run and params.set(result.state), or a mode that writes nothing, like "
                "'eval'."
            )
        self._frame.check_not_taken("assign", path)
        self._frame.check_writable("assign", path)
        self._write(path, value, "assign", "A state variable keeps its shape and kind of dtype.")

    def add_loss(self, name: str, scalar: ArrayLike) -> None:
        """Add to the loss. A repeated name adds up, and `apply` ignores it."""
        path = self._path(name)
        if jnp.shape(scalar):
            raise StructureError(
                f"add_loss at '{shorten(path)}' has shape {jnp.shape(scalar)}, and a loss is a "
                "scalar. Reduce it with jnp.mean or jnp.sum."
            )
        if self._frame.mode.writes:
            self._frame.check_writable("add_loss", path)
            self._frame.add_loss(path, as_array(path, scalar))

    def watch(self, name: str, x: T) -> T:
        """Return `x`, an array or a tree. `probe` collects it, and the gradient at it."""
        path = self._path(name)
        if not self._frame.mode.watches:
            return x
        self._frame.check_not_taken("watch", path)
        self._frame.check_writable("watch", path)
        flat = flatten(x).on_device()
        if flat.layout.paths == (ROOT,):  # One bare array.
            paths = [path]
        else:
            paths = [join(path, leaf_name) for leaf_name in flat.layout.buffer_names]
        return flat.rebuild(map(self._tap, paths, flat.buffers))

    def current_state(self) -> Params:
        """The `state` leaves below this scope, by full path, to start a `scan` carry with."""
        frame = self._frame
        frame.carried_at = frame.clock
        return Params() if frame.mode.init else self._current().select(IS_STATE)

    def with_state(self, state: Mapping[str, PyTree]) -> "Scope":
        """This scope with `state` as its current state, for `pt.run` inside a `scan`."""
        frame = self._frame
        given = Params(state)
        params = given if frame.mode.init else frame.current(self._prefix, given).set(given)
        # The carry was taken at the last `current_state`, so it lacks any write since then.
        clock = frame.clock if frame.carried_at is None else frame.carried_at
        snapshot = Frame(
            frame.mode,
            params,
            frame.taps_below(self._prefix),
            live=False,
            clock=clock,
            bound=frozenset(given),
            wide=frame.wide,
        )
        return replace(self, _frame=snapshot)

    def absorb(self, result: Result, *, state: Mapping[str, PyTree] | None = None) -> None:
        """Take over the state, losses and watched values of an inner `pt.run`.

        Args:
            result: What `pt.run(fn, scope, ...)` returned inside a transform. Stacked losses are
                summed.
            state: Use this instead of `result.state`: the final carry of a scan over time.
        """
        if not isinstance(result, Result):
            raise ArgumentTypeError(
                f"absorb takes the Result of pt.run, not a {type(result).__name__}."
            )
        frame = self._frame
        if state is None and result._started.is_on_tree and len(result.state):
            raise ScopeError(
                f"absorb at '{shorten(self._prefix or '/')}': this Result is from a run on a tree, "
                f"not on a scope of this call, so its state ({some(list(result.state))}) belongs "
                "to that tree.\n"
                "Pass state={} to take only its losses, or state=result.state to write it here."
            )
        if frame.mode.writes:
            frame.check_writable("absorb", self._prefix)
            for path, value in result.losses.items():
                frame.add_loss(path, jnp.sum(value))
            for path, value in result.watched.items():
                frame.add_watched(path, value)
        if frame.mode.init:
            return
        for path, value in Params(result.state if state is None else state).items():
            if frame.written_at.get(path, 0) > result._started.clock:
                raise ScopeError(
                    f"absorb would undo a write at '{shorten(path)}' that the inner run did not "
                    "see.\n"
                    "Absorb each result before the next write, or give each run a scope of its own."
                )
            frame.check_not_taken("absorb", path)
            self._write(path, value, "absorb", _CARRY_IT)

    def _slices(self, take: Callable[[PyTree], PyTree]) -> "Scope":
        if not shape_of(self._marker):
            raise ArgumentError(
                f"take: the scope '{shorten(self._prefix or '/')}' has no slices. Pass "
                "s.stack(name, n)."
            )
        (params, _, marker), static = self._flatten()
        # Taken in one call, so that the tree is checked against the length that the model asks for.
        taken = take({"s.stack": marker, "tree": params})
        static = static._replace(mode=replace(static.mode, is_taken=True))
        return self._unflatten(static, (taken["tree"], {}, taken["s.stack"]))

    def _flatten(self) -> tuple[_Children, _Static]:
        frame = self._frame
        # A transform would map over each leaf's first axis, which a tap from outside the stack
        # does not have.
        taps = {
            tap: zeros
            for tap, zeros in frame.taps_below(self._prefix).items()
            if tap.depth >= len(self._stack)
        }
        static = _Static(frame.mode, frame.clock, self._prefix, self._frozen, self._stack)
        return (self._current(), taps, self._marker), static

    def _flatten_with_keys(self) -> tuple[list[tuple[Key, PyTree]], _Static]:
        (params, taps, marker), static = self._flatten()
        # Our functions of trees then see the variables under their own paths, and nothing else.
        return [(Key.UNNAMED, params), (Key.HIDDEN, taps), (Key.HIDDEN, marker)], static

    @classmethod
    def _unflatten(cls, static: _Static, children: Iterable[PyTree]) -> "Scope":
        params, taps, marker = children
        frame = Frame(static.mode, params, taps, live=False, clock=static.clock)
        return cls(frame, static.prefix, static.frozen, _stack=static.stack, _marker=marker)

    def _current(self) -> Params:
        """The variables below this scope, with no gradient if it is frozen."""
        params = self._frame.current(self._prefix)
        return jax.tree.map(_without_gradient, params) if self._frozen else params

    def _path(self, name: str) -> str:
        self._frame.is_used = True
        return check_path(join(self._prefix, check_path(name)))

    def _variable(
        self, name: str, shape: int | Iterable[int], init: Initializer, dtype: DTypeLike, tags: Tags
    ) -> Array:
        path = self._path(name)
        shape = as_shape(shape, path)
        recorder = self._frame.mode.init
        if recorder is None:
            return self._read(path, shape)
        dtype = canonical(dtype)
        if path not in recorder.specs:
            deferred = Deferred(path, init, Spec(shape, dtype))
            recorder.deferred.append(deferred)
            init = deferred.init
        if self._stack:
            init = Stacked(init, len(self._stack))
        recorder.declare(path, Spec(self._stack + shape, dtype, init, tags))
        return self._placeholder(recorder, path)

    def _placeholder(self, recorder: Recorder, path: str) -> Array:
        """Zeros for a recorded variable, with those `stack` axes that are not mapped over yet."""
        spec = recorder.specs[path]
        one_slice = spec.shape[len(self._stack) :]
        return recorder.placeholder(shape_of(self._marker) + one_slice, spec.dtype)

    def _read(self, path: str, shape: Shape) -> Array:
        frame = self._frame
        self._require(path, frame.params)
        value = frame.read(path)
        if self._gathers:
            value = gather_along(value, frame.mode.batch_axes)
        wanted = shape_of(self._marker) + shape
        if value.shape != wanted:
            remedy = transpose_hint(value.shape, wanted) or (
                "Check the input's shape, or call pt.init again. Map over stacked trees with "
                "jax.vmap."
            )
            raise StructureError(
                f"'{shorten(path)}' has shape {value.shape} in the tree, but the model asks for "
                f"{wanted}.\n{remedy}"
            )
        return lax.stop_gradient(value) if self._frozen else value

    @staticmethod
    def _require(path: str, known: Mapping[str, object]) -> None:
        if path not in known:
            raise PathError(
                f"The model uses '{shorten(path)}', which does not exist{suggest(path, known)}.\n"
                f"There is: {some(list(known))}.\n"
                "Create it with s.param or s.state, and pass the whole tree that pt.init gives."
            )

    def _write(self, path: str, value: ArrayLike, verb: str, remedy: str) -> None:
        frame = self._frame
        recorder = frame.mode.init
        if recorder is None:
            self._require(path, frame.params)
            old = frame.read(path)
            tags = frame.params.tags(path)
        else:
            self._require(path, recorder.specs)
            old = self._placeholder(recorder, path)
            tags = recorder.specs[path].tags
        if STATE not in tags:
            raise ScopeError(
                f"{verb} at '{shorten(path)}': only state can be written, and this has no 'state' "
                "tag.\n"
                "Create it with s.state. In a tree that came without tags, use p.tag(where, "
                "'state').freeze(where), or pt.load(file, like=...)."
            )
        new = _as_value_for(path, value, old.dtype)
        if new.shape != old.shape or not castable(new.dtype, old.dtype):
            raise StructureError(
                f"{verb} at '{shorten(path)}': the variable is {old.dtype} {old.shape}, but the "
                f"value is {new.dtype} {new.shape}.\n"
                f"{remedy}"
            )
        if recorder is not None:  # Under `init` a write is only checked.
            return
        check_cast(verb, path, new, old.dtype)
        if not is_key(old.dtype):
            new = lax.stop_gradient(cast(new, old.dtype))
        frame.write(path, split_like(new, old))

    def _tap(self, path: str, x: Array) -> Array:
        """Add zeros to `x`. The gradient by those, which `probe` takes, is the gradient at `x`."""
        frame = self._frame
        frame.add_watched(path, x)
        if not is_floating(x.dtype):
            return x
        tap = Tap(path, depth=len(self._stack) - len(shape_of(self._marker)))
        survey = frame.mode.survey
        if survey is None:
            return x + frame.taps[tap]
        survey.taps[tap] = jax.ShapeDtypeStruct(self._stack[: tap.depth] + x.shape, x.dtype)
        return x


def _as_value_for(path: str, value: ArrayLike, dtype: DType) -> Array:
    """`value` as an array. A Python number has no dtype of its own, and takes `dtype` if it can."""
    if is_python_number(value) and holds(dtype, value):
        return jnp.asarray(to_host(path, value, dtype))
    return as_array(path, value)


def _without_gradient(x: object) -> object:
    # JAX also flattens scopes whose leaves are no arrays, and `stop_gradient` would refuse those.
    return lax.stop_gradient(x) if is_tracer(x) else x


jax.tree_util.register_pytree_with_keys(
    Scope, Scope._flatten_with_keys, Scope._unflatten, Scope._flatten
)
