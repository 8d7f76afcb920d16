"""What each operation does with a `Factored`, so that it need not be formed."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import jax
from jax.extend.core import JaxprEqn
from jax.sharding import NamedSharding, PartitionSpec

from paramtree._base.arrays import Array
from paramtree._base.dtypes import is_floating
from paramtree._jaxpr import calls
from paramtree._jaxpr.copies import COPIES, keeps_values
from paramtree._jaxpr.walk import Rule, Value, Walk, array_of, bind, type_of_atom
from paramtree.lowrank import _indexing
from paramtree.lowrank._contract import Labels, Operand, contract
from paramtree.lowrank._factored import Factored, add


def _dot(walk: Walk, eqn: JaxprEqn, operands: Sequence[Value]) -> list[Value] | None:
    """`x @ (w + a @ b)` is `x @ w + (x @ a) @ b`, on either side and for any axes."""
    (result,) = map(type_of_atom, eqn.outvars)
    if not is_floating(result.dtype) or result.sharding.spec.unreduced:
        return None
    left, right = operands
    (base,) = bind(eqn, [array_of(left), array_of(right)])
    left_labels, right_labels, labels = _dot_labels(eqn)
    rank = len(left_labels) + len(right_labels)  # The first label that no axis has.
    # The first product has no factors, and is `base`. Two weights make three more.
    _, *products = product(_terms(left, left_labels, rank), _terms(right, right_labels, rank + 1))
    precision = eqn.params["precision"]
    if not isinstance(precision, tuple):  # An algorithm may not take float32.
        precision = None
    first, *others = (contract(x + y, Operand(base, labels), precision) for x, y in products)
    return [add(base, sum(others, first))]


def _terms(value: Value, labels: Labels, rank: int) -> list[list[Operand]]:
    """`value` as a sum of products."""
    plain = [Operand(jax.numpy.asarray(array_of(value)), labels)]
    return [plain, value.factors(labels, rank)] if isinstance(value, Factored) else [plain]


def _dot_labels(eqn: JaxprEqn) -> tuple[Labels, Labels, Labels]:
    """The labels of an `einsum` that equals this `dot_general`: of each operand, and the result."""
    n_left, n_right = (type_of_atom(atom).ndim for atom in eqn.invars)
    (left_summed, right_summed), (left_batch, right_batch) = eqn.params["dimension_numbers"]
    partners = dict(zip([*right_summed, *right_batch], [*left_summed, *left_batch], strict=True))
    left = tuple(range(n_left))
    right = tuple(partners.get(axis, n_left + axis) for axis in range(n_right))
    free = [label for label in (*left, *right) if label not in partners.values()]
    return left, right, (*left_batch, *free)


def _copy(walk: Walk, eqn: JaxprEqn, operands: Sequence[Value]) -> list[Value] | None:
    """The factors keep their dtype and stay whole."""
    if not keeps_values(eqn):
        return None
    return list(map(_with_array, operands, bind(eqn, list(map(array_of, operands)))))


def _with_array(old: Value, array: Array) -> Value:
    if not isinstance(old, Factored):
        return array
    mesh = jax.typeof(array).sharding.mesh
    if mesh.axis_types == jax.typeof(old.array).sharding.mesh.axis_types:
        return replace(old, array=array)
    # The kinds of the mesh's axes have changed, as under `auto_axes`, and the factors must follow.
    whole = NamedSharding(mesh, PartitionSpec())
    return old.changed(array, lambda factor: jax.sharding.reshard(factor, whole))


def _on_all_three(params_for_factor: Callable[[JaxprEqn], dict[str, Any]]) -> Rule:
    """A rule that applies an operation to the weight and to both factors."""

    def rule(walk: Walk, eqn: JaxprEqn, operands: Sequence[Factored]) -> list[Value]:
        (weight,) = operands
        (array,) = bind(eqn, [weight.array])
        return [weight.changed(array, lambda x: bind(eqn, [x], **params_for_factor(eqn))[0])]

    return rule


def _rank_stays_last(eqn: JaxprEqn) -> dict[str, Any]:
    permutation = eqn.params["permutation"]
    return {"permutation": (*permutation, len(permutation))}


_alike = _on_all_three(lambda eqn: {})

RULES: dict[str, Rule] = {
    "dot_general": _dot,
    **dict.fromkeys(COPIES, _copy),
    "stop_gradient": _alike,
    "pvary": _alike,
    "squeeze": _alike,
    "transpose": _on_all_three(_rank_stays_last),
    "slice": _indexing.static_slice,
    "split": _indexing.split,
    "dynamic_slice": _indexing.dynamic_slice,
    "gather": _indexing.gather,
    "jit": calls.through_jit,
    "remat2": calls.through_checkpoint,
    "scan": calls.through_scan,
    "while": calls.through_while,
    "cond": calls.through_cond,
    "shard_map": calls.through_shard_map,
}
