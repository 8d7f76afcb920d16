"""Calling a model: `specs`, `init`, `apply` and `run`."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Concatenate, ParamSpec, TypeAlias, TypeVar

import jax
import numpy as np

from paramtree._base.arrays import Array, PyTree, typed_key
from paramtree._base.axes import axis_names, explicit_spec
from paramtree._base.errors import ArgumentTypeError
from paramtree._base.paths import path_order
from paramtree._exec.regroup import Source, regroup
from paramtree._layout.selectors import IS_STATE, resolve
from paramtree._model.deferred import TracedInitializerError
from paramtree._model.frame import Frame, Mode, Recorder, Taps
from paramtree._model.materialize import materialize
from paramtree._model.result import Result, Start
from paramtree._model.scope import Scope
from paramtree._tree.flatten import flatten
from paramtree._tree.node import Node
from paramtree._tree.params import Packed, Params, params_of, tree_of
from paramtree._tree.spec import Spec
from paramtree._tree.static_args import split_static

P = ParamSpec("P")
T = TypeVar("T")
Model: TypeAlias = Callable[Concatenate[Scope, P], T]


def specs(fn: Callable[..., object], /, *args: object, **kw: object) -> dict[str, Spec]:
    """The variables of `fn(scope, *args, **kw)`, in path order, with nothing allocated.

    Args:
        fn: The model, a function whose first argument is a `Scope`.
        *args: For `fn`, after the scope. Arrays count only by shape and dtype, so
            `jax.ShapeDtypeStruct` will do. Python bools, numbers and strings stay as they are.
        **kw: For `fn`, and treated like `args`.

    Returns:
        A flat dict from path to `Spec`, which `materialize`, `summary` and `load` take.
    """
    try:
        found = _record(fn, args, kw, fold_constants=False)
    except TracedInitializerError:
        found = None  # Within this block, a second failure would show this error as its cause.
    if found is None:
        # The tracer may be only a constant, as in `normal(1 / jnp.sqrt(d))`. A pass that computes
        # the constants is slower, so it comes second.
        found = _record(fn, args, kw, fold_constants=True)
    paths = list(found)
    return {paths[i]: found[paths[i]] for i in path_order(paths, "init")}


def _record(
    fn: Callable[..., object],
    args: Sequence[object],
    kw: Mapping[str, object],
    *,
    fold_constants: bool,
) -> dict[str, Spec]:
    """Trace `fn` once. With `fold_constants`, operations on constants are computed meanwhile."""
    recorder = Recorder()
    arrays, rest = split_static(
        (args, kw), lambda x: isinstance(x, (jax.Array, np.ndarray, jax.ShapeDtypeStruct))
    )

    def trace(arrays: list[Array], zero: Array) -> None:
        recorder.zero = zero if fold_constants else None
        traced_args, traced_kw = rest.fill(arrays)
        try:
            with jax.ensure_compile_time_eval() if fold_constants else nullcontext():
                call(fn, root_scope(Params(), Mode(init=recorder)), traced_args, traced_kw)
                for deferred in recorder.deferred:
                    deferred.check_unchanged()
        finally:
            recorder.zero = None  # A tracer that outlived its trace would be a leak.

    jax.eval_shape(trace, arrays, 0.0)
    return recorder.final_specs()


def init(fn: Model[P, object], key: jax.Array, /, *args: P.args, **kw: P.kwargs) -> Params:
    """The first variables of `fn(scope, *args, **kw)`: `specs`, then `materialize`.

    Args:
        fn: The model, a function whose first argument is a `Scope`. It is traced, and not computed.
        key: One random key. Each variable folds its path into it, so adding a layer changes no
            other value.
        *args: For `fn`, after the scope. Arrays count only by shape and dtype.
        **kw: For `fn`, and treated like `args`.

    Returns:
        All the variables in one tree, parameters and state alike. Their tags tell them apart.
    """
    if callable(key) and not callable(fn):
        raise ArgumentTypeError("init takes the model first, and then the key.")
    key = typed_key(key, "init")
    return materialize(specs(fn, *args, **kw), key)


def apply(fn: Model[P, T], params: PyTree, /, *args: P.args, **kw: P.kwargs) -> T:
    """The output of `fn(scope, *args, **kw)`, for a model that writes no state.

    Args:
        fn: The model, a function whose first argument is a `Scope`.
        params: `Params`, a `Packed`, any other tree with the model's paths, or a `Scope`. It may
            have leaves that the model does not read.
        *args: For `fn`, after the scope.
        **kw: For `fn`.

    Returns:
        What `fn` returns. Added losses are ignored. The call is not compiled: wrap it in `jax.jit`
            for that.

    Raises:
        ScopeError: If `fn` calls `assign`. Use `run` for such a model.
    """
    return call(fn, enter(params, args, kw, read_only=True), args, kw).out


def run(fn: Model[P, T], params: PyTree, /, *args: P.args, **kw: P.kwargs) -> Result[T, None]:
    """The output of `fn(scope, *args, **kw)`, with its state and losses.

    Args:
        fn: The model, a function whose first argument is a `Scope`.
        params: As for `apply`. Inside a model it may be a `Scope`, whose `absorb` then takes the
            result.
        *args: For `fn`, after the scope.
        **kw: For `fn`.

    Returns:
        A `Result` with `out`, `state` and `losses`. `params` does not change: the next tree is
            `params.set(result.state)`.

    Examples:
        >>> def count(s):
        ...     s.assign("n", s.state("n", (), pt.initializers.zeros()) + 1)
        >>> params = pt.init(count, jax.random.key(0))
        >>> float(params.set(pt.run(count, params).state)["n"])
        1.0
    """
    result = call(fn, enter(params, args, kw), args, kw)
    if isinstance(params, Packed):
        return with_all_state(result, flatten(params).source, packed=True)
    return result


def root_scope(params: Params, mode: Mode, taps: Taps | None = None) -> Scope:
    return Scope(Frame(mode, params, taps or {}, live=True, is_on_tree=True))


def enter(
    params: PyTree, args: Sequence[object], kw: Mapping[str, object], *, read_only: bool = False
) -> Scope:
    """A scope with a new frame, over a tree or over what an outer scope sees now."""
    if isinstance(params, Scope):
        return _enter_inner(params, read_only=read_only)
    flat = flatten(params).on_device()
    mode = Mode(writes=not read_only, batch_axes=_split_axes(args, kw))
    return root_scope(params_of(flat.layout.unpacked(), flat.leaves()), mode)


def _enter_inner(scope: Scope, *, read_only: bool) -> Scope:
    outer = scope._frame
    mode = outer.mode
    if read_only:
        mode = replace(mode, writes=False, watches=False, survey=None)
    frame = Frame(
        mode,
        outer.current(scope.path, outer.bound),
        outer.taps_below(scope.path),
        live=True,
        clock=outer.clock,
        bound=outer.bound,
        wide=outer.wide,
    )
    return replace(scope, _frame=frame)


def call(
    fn: Callable[..., T], scope: Scope, args: Sequence[object], kw: Mapping[str, object]
) -> Result[T, None]:
    """Call the model on a scope from `enter`, and collect what it has written."""
    if not callable(fn):
        raise ArgumentTypeError(
            f"The first argument is the model, a function of a Scope, not a {type(fn).__name__}."
        )
    frame = scope._frame
    try:
        out = fn(scope, *args, **kw)
    finally:
        frame.close()
    state = frame.current() if frame.mode.init else frame.current().select(IS_STATE)
    if frame.mode.is_taken:  # Nothing was written, and `absorb` must not reorder the stack's state.
        state = Params()
    start = Start(frame.started_at, frame.is_on_tree)
    return Result(out, state, frame.losses, frame.watched, _started=start)


def with_all_state(result: Result, params: Source, *, packed: bool) -> Result:
    """Add the unwritten state of `params` to `result`. With `packed`, group it as they do."""
    layout, _ = params
    if not packed:
        layout = layout.unpacked()
    state_layout = layout.subset(resolve(layout, IS_STATE, "run"))
    buffers = regroup(state_layout, flatten(result.state).source, params)
    return replace(result, state=tree_of(state_layout, buffers, packed))


def _split_axes(args: Sequence[object], kw: Mapping[str, object]) -> frozenset[Hashable]:
    """The Explicit mesh axes that split the data among the arguments.

    `Params` and scopes among them, such as a target network's, do not count as data.
    """
    axes: set[Hashable] = set()
    for x in jax.tree.leaves((args, kw), is_leaf=lambda x: isinstance(x, (Node, Scope))):
        if isinstance(x, jax.Array):
            for entry in explicit_spec(x):
                axes.update(axis_names(entry))
    return frozenset(axes)
