"""Letting someone else's transformation run on whole buffers, once its trace shows that it can."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

import jax
import jax.numpy as jnp
import optax
from jax.extend.core import Jaxpr, Literal, Var

from paramtree._base.arrays import PyTree, Shape
from paramtree._base.dtypes import standard_promotion
from paramtree._base.errors import ArgumentError
from paramtree._base.tracing import jaxprs_in_params
from paramtree._tree.flatten import flatten
from paramtree._tree.node import is_node
from paramtree._tree.optax_state import OptaxState, has_mask
from paramtree._tree.params import Params, params_of
from paramtree.optim._keywords import call_update, dummy_keywords
from paramtree.optim._transforms import (
    Keywords,
    Transform,
    TransformInfo,
    check_transformation,
    info_of,
    with_info,
)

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
            norm do. For global clipping, use `Optimizer(clip_norm=)`. Its `init` raises too, if
            the state for a parameter has another shape.

    Examples:
        >>> import optax
        >>> opt = pt.Optimizer(pt.optim.elementwise(optax.lion(1e-4)))
        >>> state = opt.init(pt.pack({"w": jnp.ones((2, 3)), "b": jnp.ones(3)}))
        >>> [x.shape for x in jax.tree.leaves(state.opt_state)]
        [(), (9,)]
    """
    check_transformation(tx, "elementwise")
    if info_of(tx).elementwise:
        return tx
    with suppress(TypeError):  # It needs keywords, so it is checked when a step brings them.
        _check(tx, {})
    _check_state(tx, _PROBE)

    def init(params: PyTree) -> OptaxState:
        # It may factor only matrices that are larger than the probe, so try the real shapes too.
        shapes = {shape for shape, _ in flatten(params).describe()}
        _check_state(tx, {str(n): shape for n, shape in enumerate(sorted(shapes))})
        return tx.init(params)

    def unwrap(extra: Keywords) -> Transform:
        if extra:
            _check(tx, extra)
        inner: Transform = tx
        return inner

    def update(
        grads: PyTree, state: OptaxState, params: PyTree = None, **extra: PyTree
    ) -> tuple[PyTree, OptaxState]:
        done = call_update(unwrap(extra), grads, state, params, extra)
        return done.updates, done.state

    info = TransformInfo(elementwise=True, unwrap=unwrap)
    return with_info(optax.GradientTransformationExtraArgs(init, update), info)


def _abstract(shapes: Mapping[str, Shape]) -> Params:
    leaves = {path: jax.ShapeDtypeStruct(shape, jnp.float32) for path, shape in shapes.items()}
    return params_of(*flatten(leaves).source)


def _check_state(tx: Transform, shapes: Mapping[str, Shape]) -> None:
    """Raise unless all that `tx` keeps for a parameter of these `shapes` has that one's shape."""
    with standard_promotion():
        state = jax.eval_shape(lambda params: _unmasked_state(tx, params), _abstract(shapes))
    for field in filter(is_node, jax.tree.leaves(state, is_node)):
        for path, (shape, _) in flatten(field).types_by_path().items():
            needed = shapes.get(path.partition("/")[0], shape)
            if shape not in (needed, ()):
                raise ArgumentError(
                    f"elementwise: for a parameter of shape {needed}, this transformation keeps an "
                    f"array of shape {shape}, as factored moments are. So its steps would depend "
                    f"on how the tree is packed.\n{_UNWRAPPED}"
                )


def _check(tx: Transform, extra: Keywords) -> None:
    probe = _abstract(_PROBE)

    def step(params: PyTree) -> tuple[PyTree, OptaxState]:
        state = _unmasked_state(tx, params)
        done = call_update(tx, params, state, params, {**extra, **dummy_keywords(params)})
        return done.updates, done.state

    with standard_promotion():
        jaxpr = jax.make_jaxpr(step)(probe).jaxpr
    if name := next(_combinations(jaxpr), None):
        raise ArgumentError(
            f"elementwise: this transformation combines elements (by {name}), so its steps would "
            f"depend on how the tree is packed.\n{_UNWRAPPED} For global clipping, use the "
            "Optimizer's clip_norm=, and to drop steps its skip_nonfinite=."
        )


def _unmasked_state(tx: Transform, params: PyTree) -> OptaxState:
    remedy = f"{_UNWRAPPED} Or give each part of the tree a rule of its own."
    try:
        state = tx.init(params)
    except (ValueError, LookupError, TypeError) as error:
        raise ArgumentError(
            "elementwise: this transformation works on certain trees only, as one with a mask "
            f"does, and a buffer has no paths.\n{remedy}"
        ) from error
    if has_mask(state):
        raise ArgumentError(
            "elementwise: this transformation has a mask or labels, and a buffer has no paths.\n"
            + remedy
        )
    return state


def _combinations(jaxpr: Jaxpr) -> Iterator[str]:
    """The operations in which an element of a result depends on other elements of a leaf."""
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        inner = list(jaxprs_in_params(equation.params))
        taken = _shapes(equation.invars) & set(_PROBE.values())
        if taken and name.startswith(_MIXING):
            yield name
        elif inner and name != "reduce":
            for body in inner:
                yield from _combinations(body)
        elif taken and _shapes(equation.outvars) - taken:
            yield name


def _shapes(variables: Iterable[Var | Literal]) -> set[Shape]:
    return {getattr(variable.aval, "shape", ()) for variable in variables}
