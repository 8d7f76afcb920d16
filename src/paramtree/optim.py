"""optax's optimizers with optax's defaults, marked as elementwise so that they run on buffers."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from paramtree._base.dtypes import is_floating, wide
from paramtree._base.errors import ArgumentError, SelectorError
from paramtree._base.messages import shorten, some
from paramtree._exec.regroup import regroup
from paramtree._layout.layout import subset
from paramtree._layout.pairing import check_pair, described
from paramtree._layout.questions import ask
from paramtree._layout.selectors import is_optional, is_selector, match
from paramtree._tree.flatten import flatten
from paramtree._tree.packed import tree_of

__all__ = ["adam", "adamw", "piecewise_constant", "rmsprop", "sgd"]


class _Elementwise(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    """A transformation that gives the same values however the elements are grouped into leaves."""


def sgd(
    learning_rate: optax.ScalarOrSchedule,
    momentum: float | None = None,
    nesterov: bool = False,
    accumulator_dtype: Any = None,
    *,
    lr_in_velocity: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`optax.sgd`: `v = momentum * v + g`, and a step of `-lr * v`.

    With `lr_in_velocity` it is `v = momentum * v - lr * g` and a step of `v`, as in OneFlow. The
    two differ once the rate changes.
    """
    if not lr_in_velocity or momentum is None:
        return _Elementwise(*optax.sgd(learning_rate, momentum, nesterov, accumulator_dtype))
    velocity = optax.trace(momentum, nesterov, accumulator_dtype)
    return _Elementwise(*optax.chain(optax.scale_by_learning_rate(learning_rate), velocity))


def adam(
    learning_rate: optax.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
    bias_correction: bool = True,
) -> optax.GradientTransformationExtraArgs:
    """`optax.adam`. Without `bias_correction` the step is `-lr * m / (sqrt(v) + eps)`."""
    scale = optax.scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov)

    def uncorrected(grads: Any, state: Any, params: Any = None) -> Any:
        _, state = scale.update(grads, state, params)
        mean = optax.tree.update_moment(grads, state.mu, b1, 1) if nesterov else state.mu
        return jax.tree.map(lambda m, v: m / (jnp.sqrt(v + eps_root) + eps), mean, state.nu), state

    first = scale if bias_correction else optax.GradientTransformation(scale.init, uncorrected)
    return _Elementwise(*optax.chain(first, optax.scale_by_learning_rate(learning_rate)))


def adamw(
    learning_rate: optax.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    mu_dtype: Any = None,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: Any = None,
    *,
    nesterov: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`optax.adamw`, whose `mask` may also be a selector.

    The mask names the leaves to decay: a selector such as `pt.tagged("regularizable")`, or a tree
    of bools, which is paired by path. A bare function is optax's kind, from the tree to its mask,
    and runs leaf by leaf. Wrap a function of the path in `pt.match`.
    """
    if mask is None or isinstance(mask, bool) or (callable(mask) and not isinstance(mask, type)):
        own = _of_the_tree(mask) if callable(mask) else mask
        tx = optax.adamw(
            learning_rate, b1, b2, eps, eps_root, mu_dtype, weight_decay, own, nesterov=nesterov
        )
        return tx if callable(mask) else _Elementwise(*tx)
    return _Elementwise(
        *optax.chain(
            optax.scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov),
            _masked(optax.add_decayed_weights(weight_decay), mask),
            optax.scale_by_learning_rate(learning_rate),
        )
    )


def rmsprop(
    learning_rate: optax.ScalarOrSchedule,
    decay: float = 0.9,
    eps: float = 1e-8,
    initial_scale: float = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: float | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`optax.rmsprop`."""
    return _Elementwise(
        *optax.rmsprop(
            learning_rate,
            decay,
            eps,
            initial_scale,
            eps_in_sqrt,
            centered,
            momentum,
            nesterov,
            bias_correction,
        )
    )


def piecewise_constant(boundaries: Sequence[int], values: Sequence[float]) -> optax.Schedule:
    """A schedule of absolute `values`. At `step == boundary` the earlier value still holds.

    Examples:
        >>> schedule = pt.optim.piecewise_constant([2], [1.0, 0.5])
        >>> [float(schedule(step)) for step in range(4)]
        [1.0, 1.0, 1.0, 0.5]
    """
    if len(values) != len(boundaries) + 1 or any(a >= b for a, b in pairwise(boundaries)):
        raise ArgumentError(
            "piecewise_constant needs rising boundaries and one more value than boundaries, but "
            f"got {list(boundaries)} and {list(values)}."
        )
    return _PiecewiseConstant(boundaries, values)


class _PiecewiseConstant:
    def __init__(self, boundaries: Sequence[int], values: Sequence[float]) -> None:
        self._boundaries, self._values = np.asarray(boundaries).tolist(), list(values)

    def __reduce__(self) -> tuple[Any, ...]:
        return piecewise_constant, (self._boundaries, self._values)

    def __call__(self, step: Any) -> jax.Array:
        levels = jnp.asarray(self._values, float)
        if not isinstance(step, jax.Array):  # On the host, a step may have any size.
            return levels[np.searchsorted(self._boundaries, step)]
        step = step.astype(int) if step.dtype == bool else step
        passed, edges = 0, self._boundaries
        if not is_floating(step.dtype):
            # A boundary that the step's dtype cannot hold is always passed, or never.
            info = jnp.iinfo(step.dtype)
            passed = sum(edge < info.min for edge in edges)
            edges = [math.floor(edge) for edge in edges if info.min <= edge < info.max]
        own = np.array(edges, wide(step.dtype)).reshape(-1, *[1] * step.ndim)
        return levels[passed + jnp.sum(step.astype(own.dtype)[None] > own, 0)]


def _of_the_tree(mask: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A function that is optax's kind of mask, checked not to be meant for a path."""
    remedy = (
        "A bare function gets the whole tree, and returns a tree of bools. For a function of the "
        "path, pass mask=pt.match(function)."
    )

    def checked(tree: Any) -> Any:
        try:
            answer = mask(tree)
        except Exception as error:
            error.add_note(f"In adamw's mask=. {remedy}")
            raise
        if isinstance(answer, (bool, np.bool_)):
            by_path = set()
            with suppress(Exception):  # Then it is no function of a path.
                by_path = {bool(mask(path)) for path in flatten(tree).layout.paths}
            if by_path - {bool(answer)}:
                raise SelectorError(
                    f"adamw: mask= gives {answer} for all leaves at once.\n{remedy}"
                )
        return answer

    return checked


def _masked(inner: Any, mask: Any) -> Any:
    """`inner` on the leaves that `mask` selects, which in a `Packed` may be parts of buffers."""
    selector = match(mask) if is_selector(mask) else None

    def part_of(tree: Any) -> Any:
        flat = flatten(tree)
        if selector is not None:
            chosen = ask(flat.layout, selector, "adamw: mask=")
            if 1 not in chosen and not is_optional(selector):
                raise SelectorError(
                    f"adamw: mask={shorten(repr(mask))} selects none of its rule's leaves "
                    f"({some(flat.layout.paths)}), so nothing would decay.\n"
                    "To allow this, pass pt.match(..., optional=True). Otherwise select by path, "
                    "like '**/w', or add the tag to Params with p.tag(where, tag): leaves from "
                    "other programs and their files have none but 'trainable'."
                )
        else:
            flags = flatten(mask, numbers=True)
            sides = ("params", described(*flat.source)), ("mask", described(*flags.source))
            remedy = "A mask tree needs a bool for each parameter. A selector is simpler."
            check_pair("adamw", *sides, remedy, fits=lambda a, b: b[0] == (), allow_extra=True)
            chosen = bytes(bool(flags.buffers[flags.layout.index[p]]) for p in flat.layout.paths)
        layout = subset(flat.layout, chosen)
        return tree_of(layout, regroup(layout, flat.source))

    def update(updates: Any, state: Any, params: Any = None) -> Any:
        if params is None:
            raise ArgumentError(
                "adamw decays the parameters, so pass them: tx.update(grads, state, params)."
            )
        flat, decayed = flatten(updates), part_of(params)
        part = flatten(decayed)
        own = part.rebuild(regroup(part.layout, flat.source))
        own, state = inner.update(own, state, decayed)
        return flat.rebuild(regroup(flat.layout, flatten(own).source, flat.source)), state

    return optax.GradientTransformation(lambda params: inner.init(part_of(params)), update)
