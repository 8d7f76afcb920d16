"""Gradients of a model: by its parameters, and at the values that it watches."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar, overload

import jax
import jax.numpy as jnp

from paramtree._base.arrays import Array, PyTree
from paramtree._base.dtypes import widen
from paramtree._base.errors import ArgumentTypeError
from paramtree._base.mapped import AxisName, averaged_axes, vary
from paramtree._exec.regroup import Source, regroup
from paramtree._layout.layout import Buffers, Layout
from paramtree._layout.selectors import IS_TRAINABLE, Where, require_floats, resolve
from paramtree._model import hints
from paramtree._model.frame import Survey, Taps
from paramtree._model.loss_result import is_loss
from paramtree._model.losses import Loss
from paramtree._model.replicas import OnReplica, Replicas
from paramtree._model.result import Result
from paramtree._model.running import Model, call, enter, root_scope, with_all_state
from paramtree._model.scope import Scope
from paramtree._tree.flatten import flatten
from paramtree._tree.params import Packed, tree_of
from paramtree._tree.structure import structure_of

P = ParamSpec("P")
T = TypeVar("T")
Aux = TypeVar("Aux")


@overload
def value_and_grad(
    fn: Model[P, tuple[object, Aux]],
    where: "Where | None" = IS_TRAINABLE,
    *,
    has_aux: Literal[True],
    fill: bool = False,
    scope: Literal[True] = True,
    axis_name: AxisName = None,
) -> Callable[Concatenate[PyTree, P], tuple[Result[jax.Array, Aux], PyTree]]: ...
@overload
def value_and_grad(
    fn: Model[P, object],
    where: "Where | None" = IS_TRAINABLE,
    *,
    has_aux: bool = False,
    fill: bool = False,
    scope: Literal[True] = True,
    axis_name: AxisName = None,
) -> Callable[Concatenate[PyTree, P], tuple[Result[jax.Array, Any], PyTree]]: ...
@overload
def value_and_grad(
    fn: Callable[Concatenate[T, P], object],
    where: "Where | None" = IS_TRAINABLE,
    *,
    has_aux: bool = False,
    fill: bool = False,
    scope: Literal[False],
    axis_name: AxisName = None,
) -> Callable[Concatenate[T, P], tuple[Result[jax.Array, Any], PyTree]]: ...
def value_and_grad(
    fn: Callable[..., object],
    where: "Where | None" = IS_TRAINABLE,
    *,
    has_aux: bool = False,
    fill: bool = False,
    scope: bool = True,
    axis_name: AxisName = None,
) -> Callable[..., tuple[Result, PyTree]]:
    """A function `(params, *args, **kw) -> (Result, grads)` for the loss `fn(scope, *args, **kw)`.

    The gradient is that of `Result.loss`, so it includes the added losses.

    Args:
        fn: Returns a scalar, or with `has_aux` a pair of a scalar and anything.
        where: The leaves to differentiate by. Only floating ones count.
        has_aux: Put the second result of `fn` into `Result.aux`.
        fill: Give `grads` the structure of `params`, with zeros for the other leaves. Otherwise
            it holds only the selected ones.
        scope: With `False`, `fn` gets `params` themselves, in their own type. It may then also
            return a `Result`, whose `state` has new values for leaves outside `where`.
        axis_name: One or several axes of a `shard_map`, `pmap` or `vmap`, over which the batch is
            split. The losses, the gradient and the written state are then the replicas' means,
            and each replica gets its own random keys. `aux` stays its own.

    Returns:
        The function, which is not compiled. Its `grads` are `Params`, or a `Packed` for a `Packed`.
            With `fill` they have the type of `params`.

    Examples:
        >>> def loss(s):
        ...     return s.param("w", (), pt.initializers.ones()) ** 2
        >>> result, grads = pt.value_and_grad(loss)(pt.Params({"w": 3.0}))
        >>> float(result.loss), float(grads["w"])
        (9.0, 6.0)
    """

    replicas = Replicas.over("value_and_grad", axis_name)

    def evaluate(params: PyTree, /, *args: object, **kw: object) -> tuple[Result, PyTree]:
        if isinstance(params, Scope):
            raise ArgumentTypeError(
                "value_and_grad takes a tree. Inside a model, use jax.grad on the scope."
            )
        flat = flatten(params).on_device()
        mask = resolve(flat.layout, where, "value_and_grad")
        mask = require_floats(flat.layout, flat.describe(), mask, "value_and_grad")
        structure = None if scope else structure_of(params, flat)
        loss = Loss(fn, has_aux, structure)
        chosen = flat.layout.subset(mask)

        def gradient(own: Source, arguments: PyTree) -> OnReplica:
            result, grads = differentiate(
                loss, own, chosen, arguments["args"], arguments["keywords"], replicas
            )
            return OnReplica(result, grads)

        # Errors about an argument show these two names.
        result, grads, *_ = replicas.run(gradient, flat.source, {"args": args, "keywords": kw})
        packed = isinstance(params, Packed)
        if scope:
            result = with_all_state(result, flat.source, packed=packed)
        if not fill:
            return result, tree_of(chosen, grads, packed)
        zeros = Source(flat.layout, [jnp.zeros_like(x) for x in flat.buffers])
        return result, flat.rebuild(regroup(flat.layout, Source(chosen, grads), zeros))

    return evaluate


def differentiate(
    loss: Callable[..., Result],
    params: Source,
    chosen: Layout,
    args: Sequence[object],
    kw: Mapping[str, object],
    replicas: Replicas,
    factors: Sequence[Array] = (),
) -> tuple[Result, Buffers]:
    """The result of a `Loss`, and in the buffers of `chosen` its gradient times `factors`."""

    def scaled_loss(buffers: Buffers) -> tuple[Array, Result]:
        with averaged_axes((*averaged_axes.value, *replicas.axes)):
            result = loss(Source(chosen, buffers), params, args, kw)
        # A loss that has taken its own `pmean` is typed as one value for all replicas. Typed as
        # varying, it counts once on each of them, as any other loss does.
        total = vary(jnp.asarray(result.loss), replicas.axes)
        for factor in factors:
            dtype = widen(total.dtype)
            total = total.astype(dtype) * factor.astype(dtype)
        replicas.check_not_summed(total, chosen, buffers)
        return total, result

    try:
        trained = replicas.apart(chosen, regroup(chosen, params))
        grads, result = jax.grad(scaled_loss, has_aux=True)(trained)
    except Exception as error:
        hints.note_in_gradient(error)
        raise
    return result, grads


def probe(
    fn: Model[P, object], params: PyTree, /, *args: P.args, **kw: P.kwargs
) -> tuple[dict[str, jax.Array], dict[str, jax.Array] | None]:
    """The value at every `s.watch` of `fn(scope, *args, **kw)`, and the loss's gradient there.

    Args:
        fn: The model. Its output plus its added losses is the loss. Its state writes are dropped.
        params: As for `apply`.
        *args: For `fn`, after the scope.
        **kw: For `fn`.

    Returns:
        The pair `(values, grads)`, two dicts by path. `grads` is `None` where `fn` returns no
            scalar, and leaves out values that are not floating. Inside a scan or a `vmap`,
            gradients are per slice under `s.stack`, and otherwise summed over the steps or the
            batch.

    Examples:
        >>> values, grads = pt.probe(lambda s, x: s.watch("h", 2 * x) ** 2, {}, 3.0)
        >>> float(values["h"]), float(grads["h"])
        (6.0, 12.0)
    """
    is_frozen = False
    if isinstance(params, Scope):
        is_frozen = params._frozen
        params = replace(params, _prefix="")
    frame = enter(params, args, kw)._frame

    def run(taps: Taps, survey: Survey | None = None) -> tuple[Array | None, dict[str, Array]]:
        """The loss, if the model gives one, and the watched values."""
        scope = root_scope(frame.params, replace(frame.mode, watches=True, survey=survey), taps)
        result = call(fn, scope.frozen() if is_frozen else scope, args, kw)
        loss = result.loss if is_loss(result.out) else None
        return loss, result.watched

    # The zeros to differentiate by need the shapes of the watched values, so a first pass finds
    # those without computing anything.
    survey = Survey()
    loss, _ = jax.eval_shape(lambda: run({}, survey))
    taps = {tap: jnp.zeros(x.shape, x.dtype) for tap, x in survey.taps.items()}
    if loss is None:
        _, values = run(taps)
        return values, None
    grads, values = jax.grad(run, has_aux=True)(taps)
    return values, {tap.path: grad for tap, grad in grads.items()}
