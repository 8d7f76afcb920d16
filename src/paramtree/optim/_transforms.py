"""What is known of an optax transformation, and how to call any of them."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax

from paramtree._base.arrays import PyTree
from paramtree._base.dtypes import standard_promotion
from paramtree._base.errors import ArgumentError, ArgumentTypeError
from paramtree._base.messages import shorten, some
from paramtree._base.tracing import jaxprs_in_params
from paramtree._tree.flatten import flatten
from paramtree._tree.optax_state import HYPERPARAMS, OptaxState, has_mask
from paramtree._tree.params import params_of

Transform: TypeAlias = Any  # Anything with optax's `init` and `update`.


@dataclass(frozen=True)
class TransformInfo:
    """What `Optimizer` can know of a transformation that this package made."""

    elementwise: bool = False  # It gives the same values however elements are grouped into leaves.
    settings: Mapping[str, Any] = field(default_factory=dict)  # Its numbers and schedules.
    tunable: bool = False

    @property
    def is_ours(self) -> bool:
        """Whether it runs no code of the user's on the tree, and so takes no keywords."""
        return self.elementwise and bool(self.settings)

    @property
    def has_schedule(self) -> bool:
        return any(map(callable, self.settings.values()))


class _WithInfo(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    _info = TransformInfo()


def with_info(tx: Transform, info: TransformInfo) -> optax.GradientTransformationExtraArgs:
    """Attach `info` to `tx`, whose `update` takes any keyword."""
    result = _WithInfo(tx.init, tx.update)
    result._info = info
    return result


def info_of(tx: Transform) -> TransformInfo:
    return tx._info if isinstance(tx, _WithInfo) else _WithInfo._info


# Calling any transformation, with those of a step's keyword arguments that it takes.

CHANGE_A_SETTING = (
    "To change a setting between steps, use a schedule, or call opt.tune(state, name=value). That "
    "needs tunable=True on an optimizer from pt.optim, or optax.inject_hyperparams on any other."
)
# Under these keywords a transformation takes a function of the parameters.
OBJECTIVES = ("value_fn", "obj_fn")
_REFUSED = re.compile(r"unexpected keyword argument '(\w+)'")
_NEEDED = re.compile(r"required keyword-only arguments?: (.*)|^(\w+_fn) must be provided")
# Where the tree that a transformation is being shown stands in the whole one, for selectors.
shown_scope = ContextVar("paramtree scope", default="")


def check_transformation(tx: Any, what: str) -> None:
    if not (hasattr(tx, "init") and hasattr(tx, "update")):
        raise ArgumentTypeError(
            f"{what}: {shorten(repr(tx))} is no optax transformation. Make one with a call like "
            "pt.optim.adam(1e-3)."
        )


def dummy_keywords(grads: PyTree) -> dict[str, Any]:
    """The keywords of a line search, for a step that is traced and whose result does not count."""
    return {"value": jnp.zeros(()), "grad": grads, "value_fn": lambda params, **_: jnp.zeros(())}


def call_update(
    tx: Transform, grads: PyTree, state: OptaxState, params: PyTree, keywords: Mapping[str, Any]
) -> Any:
    """`tx.update`, without the keywords that it refuses. No type or signature shows those."""
    if ignored := sorted(keywords.keys() & getattr(state, HYPERPARAMS, ())):
        raise ArgumentTypeError(
            f"Optimizer: optax would ignore the keyword {some(ignored)}. {CHANGE_A_SETTING}"
        )
    try:
        return tx.update(grads, state, params, **keywords)
    except (TypeError, ValueError) as error:
        if needed := _NEEDED.search(str(error)):
            raise ArgumentTypeError(
                f"Optimizer: this transformation needs {needed[1] or needed[2]}, as a keyword of "
                "opt.step or opt.update.\nminimize gives only value=, so a line search takes "
                "opt.step(state, grads, value=, grad=, value_fn=). In a chain, all parts must "
                "accept the keyword."
            ) from error
        refused = _REFUSED.search(str(error))
        if not refused or refused[1] not in keywords:
            raise
    rest = {name: value for name, value in keywords.items() if name != refused[1]}
    return call_update(tx, grads, state, params, rest)


# Letting someone else's transformation run on whole buffers, once its trace shows that it can.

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
    if info_of(tx).elementwise:
        return tx
    with suppress(TypeError):  # It needs keywords, so it is checked when a step brings them.
        _check(tx, {})

    def update(grads: PyTree, state: OptaxState, params: PyTree = None, **extra: Any) -> Any:
        if extra:
            _check(tx, extra)
        return call_update(tx, grads, state, params, extra)

    return with_info(
        optax.GradientTransformationExtraArgs(tx.init, update), TransformInfo(elementwise=True)
    )


def _check(tx: Transform, extra: Mapping[str, Any]) -> None:
    flat = flatten({path: jax.ShapeDtypeStruct(s, jnp.float32) for path, s in _PROBE.items()})
    probe = params_of(*flat.source)

    def step(params: PyTree) -> Any:
        state = _unmasked_state(tx, params)
        return call_update(tx, params, state, params, {**extra, **dummy_keywords(params)})

    with standard_promotion():
        jaxpr = jax.make_jaxpr(step)(probe).jaxpr
    if name := next(_combinations(jaxpr), None):
        raise ArgumentError(
            f"elementwise: this transformation combines elements (by {name}), so its steps would "
            f"depend on how the tree is packed.\n{_UNWRAPPED} For global clipping, use the "
            "Optimizer's clip_norm=, and to drop steps its skip_nonfinite=."
        )


def _unmasked_state(tx: Transform, params: PyTree) -> Any:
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


def _combinations(jaxpr: Any) -> Iterator[str]:
    """The operations in which an element of a result depends on other elements of a leaf."""
    for equation in jaxpr.eqns:
        name, inner = equation.primitive.name, list(jaxprs_in_params(equation.params))
        taken = _shapes(equation.invars) & set(_PROBE.values())
        if taken and name.startswith(_MIXING):
            yield name
        elif inner and name != "reduce":
            for body in inner:
                yield from _combinations(body)
        elif taken and _shapes(equation.outvars) - taken:
            yield name


def _shapes(variables: Any) -> set[Any]:
    return {getattr(variable.aval, "shape", ()) for variable in variables}
