"""Letting someone else's transformation run on whole buffers, once its trace shows that it can."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import optax

from paramtree._base.dtypes import standard_promotion
from paramtree._base.errors import ArgumentError
from paramtree._base.tracing import jaxprs_in_params
from paramtree._tree.flatten import flatten
from paramtree._tree.packed import params_of
from paramtree.optim._keywords import call_update, check_transformation, stand_ins
from paramtree.optim._marks import Marks, marked, marks_of

# Sizes that nothing else has. The matrix is large enough for optax to factor its moments.
_PROBE = {"matrix": (131, 137), "vector": (139,)}
# These combine elements and keep the shape. Any other way to combine them changes it.
_MIXING = ("cum", "sort", "rev", "fft", "gather", "scatter", "dot", "conv_", "pad", "reduce_window")
_UNWRAPPED = "Pass it to pt.Optimizer without elementwise, where it runs leaf by leaf."


def elementwise(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Let an optax transformation run on the whole buffers of a `Packed`, as those here do.

    Args:
        tx: One in which each element's step depends on that element alone. That it ignores paths
            and shapes is your promise: it will see flat buffers of many parameters.

    Raises:
        ArgumentError: If `tx` has a mask or combines elements, as `optax.lamb` and clipping by a
            norm do. For global clipping, use `Optimizer(clip_norm=)`.

    Examples:
        >>> import optax
        >>> opt = pt.Optimizer(pt.optim.elementwise(optax.lion(1e-4)))
        >>> state = opt.init(pt.pack({"w": jnp.ones((2, 3)), "b": jnp.ones(3)}))
        >>> [x.shape for x in jax.tree.leaves(state.opt_state)]
        [(), (9,)]
    """
    check_transformation(tx, "elementwise")
    if marks_of(tx).elementwise:
        return tx
    with suppress(TypeError):  # It needs keywords, so it is checked when a step brings them.
        _check(tx, {})

    def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        if extra:
            _check(tx, extra)
        return call_update(tx, grads, state, params, extra)

    return marked(optax.GradientTransformationExtraArgs(tx.init, update), Marks(elementwise=True))


def _check(tx: Any, extra: Mapping[str, Any]) -> None:
    flat = flatten({path: jax.ShapeDtypeStruct(s, jnp.float32) for path, s in _PROBE.items()})
    probe = params_of(*flat.source)

    def step(params: Any) -> Any:
        state = _unmasked_state(tx, params)
        return call_update(tx, params, state, params, {**extra, **stand_ins(params)})

    with standard_promotion():
        jaxpr = jax.make_jaxpr(step)(probe).jaxpr
    if name := next(_combinations(jaxpr), None):
        raise ArgumentError(
            f"elementwise: this transformation combines elements (by {name}), so its steps would "
            f"depend on how the tree is packed.\n{_UNWRAPPED} For global clipping, use the "
            "Optimizer's clip_norm=, and to drop steps its skip_nonfinite=."
        )


def _unmasked_state(tx: Any, params: Any) -> Any:
    remedy = f"{_UNWRAPPED} Or give each part of the tree a rule of its own."
    try:
        state = tx.init(params)
    except (ValueError, LookupError, TypeError) as error:
        raise ArgumentError(
            "elementwise: this transformation works on certain trees only, as one with a mask "
            f"does, and a buffer has no paths.\n{remedy}"
        ) from error
    if any(map(_is_masked, jax.tree.leaves(state, is_leaf=_is_masked))):
        raise ArgumentError(
            "elementwise: this transformation has a mask or labels, and a buffer has no paths.\n"
            + remedy
        )
    return state


def _is_masked(state: Any) -> bool:
    return isinstance(state, optax.MaskedState)


def _combinations(jaxpr: Any) -> Iterator[str]:
    """The operations in which an element of a result depends on other elements of a leaf."""
    for equation in jaxpr.eqns:
        name, inner = equation.primitive.name, list(jaxprs_in_params(equation.params))
        taken = _shapes(equation.invars) & set(_PROBE.values())
        if taken and name.startswith(_MIXING):
            yield name
        elif inner and name != "reduce":
            for own in inner:
                yield from _combinations(own)
        elif taken and _shapes(equation.outvars) - taken:
            yield name


def _shapes(variables: Any) -> set[Any]:
    return {getattr(variable.aval, "shape", ()) for variable in variables}
