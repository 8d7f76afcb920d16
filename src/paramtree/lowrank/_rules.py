"""What each operation does with a `Factored`, so that it need not be formed."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import product, starmap
from typing import NamedTuple

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from paramtree._base.arrays import Array
from paramtree._base.dtypes import is_floating
from paramtree._base.mapped import vary_like
from paramtree._jaxpr import calls
from paramtree._jaxpr.copies import COPIES, follow, keeps_values
from paramtree._jaxpr.walk import Rule, Value, Walk, array_of, bind, type_of_atom
from paramtree.lowrank import _indexing
from paramtree.lowrank._contract import Labels, Operand, contract
from paramtree.lowrank._factored import Factored, add


def _dot(walk: Walk, eqn: JaxprEqn, operands: Sequence[Value]) -> list[Value] | None:
    """`x @ (w + a @ b)` is `x @ w + (x @ a) @ b`, on either side and for any axes."""
    (result,) = map(type_of_atom, eqn.outvars)
    if not is_floating(result.dtype) or result.sharding.spec.unreduced:
        return None
    (base,) = bind(eqn, operands)
    precision = eqn.params["precision"]
    if not isinstance(precision, tuple):  # An algorithm may not take float32.
        precision = None
    left, right = (replace(x, path="") if isinstance(x, Factored) else x for x in operands)
    return [_with_changes(base, left, right, _dot_labels(eqn), precision)]


class _DotLabels(NamedTuple):
    """Those of an `einsum` that equals a `dot_general`."""

    left: Labels
    right: Labels
    result: Labels


@partial(jax.jit, static_argnums=(3, 4))  # Without their paths, equal layers share one trace.
def _with_changes(
    base: Array, left: Value, right: Value, labels: _DotLabels, precision: lax.PrecisionLike
) -> Array:
    """Add what the factors contribute to `base`, the product of the plain arrays."""
    rank = len(labels.left) + len(labels.right)  # The first label that no axis has.
    # The first product has no factors, and is `base`. Two weights make three more.
    _, *products = product(_terms(left, labels.left, rank), _terms(right, labels.right, rank + 1))
    like = Operand(base, labels.result)
    first, *others = (contract(x + y, like, precision) for x, y in products)
    return add(base, sum(others, first))


def _terms(value: Value, labels: Labels, rank: int) -> list[list[Operand]]:
    """`value` as a sum of products."""
    plain = [Operand(jax.numpy.asarray(array_of(value)), labels)]
    return [plain, value.factors(labels, rank)] if isinstance(value, Factored) else [plain]


def _dot_labels(eqn: JaxprEqn) -> _DotLabels:
    n_left, n_right = (type_of_atom(atom).ndim for atom in eqn.invars)
    (left_summed, right_summed), (left_batch, right_batch) = eqn.params["dimension_numbers"]
    partners = dict(zip([*right_summed, *right_batch], [*left_summed, *left_batch], strict=True))
    left = tuple(range(n_left))
    right = tuple(partners.get(axis, n_left + axis) for axis in range(n_right))
    free = [label for label in (*left, *right) if label not in partners.values()]
    return _DotLabels(left, right, (*left_batch, *free))


def _copy(walk: Walk, eqn: JaxprEqn, operands: Sequence[Value]) -> list[Value] | None:
    """The factors keep their dtype and stay whole."""
    if not keeps_values(eqn):
        return None

    def copied(position: int, array: Array) -> Value:
        old = operands[position]
        if not isinstance(old, Factored):
            return array
        return old.changed(array, lambda factor: vary_like(follow(eqn, position, factor), array))

    return list(starmap(copied, enumerate(bind(eqn, operands))))


def _new_axes(walk: Walk, eqn: JaxprEqn, operands: Sequence[Factored]) -> list[Value] | None:
    """`w[None]`. A broadcast that repeats the weight is another use."""
    (weight,) = operands
    (array,) = bind(eqn, [weight.array])
    if array.size != weight.array.size:
        return None
    new = [axis for axis in range(array.ndim) if axis not in eqn.params["broadcast_dimensions"]]
    return [weight.changed(array, partial(lax.expand_dims, dimensions=new))]


def _alike(walk: Walk, eqn: JaxprEqn, operands: Sequence[Factored]) -> list[Value]:
    """The same operation on the weight and on both factors."""
    (weight,) = operands
    (array,) = bind(eqn, [weight.array])
    (a,) = bind(eqn, [weight.a])
    (b,) = bind(eqn, [weight.b])
    return [replace(weight, array=array, a=a, b=b)]


def _transpose(walk: Walk, eqn: JaxprEqn, operands: Sequence[Factored]) -> list[Value]:
    (weight,) = operands
    (array,) = bind(eqn, [weight.array])
    with_rank_last = (*eqn.params["permutation"], array.ndim)
    return [weight.changed(array, partial(lax.transpose, permutation=with_rank_last))]


RULES: dict[str, Rule] = {
    "dot_general": _dot,
    **dict.fromkeys(COPIES, _copy),
    "stop_gradient": _alike,
    "rev": _alike,
    "broadcast_in_dim": _new_axes,
    "squeeze": _alike,
    "transpose": _transpose,
    "slice": _indexing.static_slice,
    "split": _indexing.split,
    "unstack": _indexing.unstack,
    "dynamic_slice": _indexing.dynamic_slice,
    "gather": _indexing.gather,
    "jit": calls.through_jit,
    "remat2": calls.through_checkpoint,
    "scan": calls.through_scan,
    "while": calls.through_while,
    "cond": calls.through_cond,
    "shard_map": calls.through_shard_map,
}
