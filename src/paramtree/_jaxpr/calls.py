"""Rules that take stand-ins into the operations which have a body.

Each calls JAX's own transform again, around a walk of the body, since the params of the primitives
differ between versions. A result has one type for all branches and all rounds of a loop, so it
stays a stand-in only if it is an operand, unchanged.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.sharding import NamedSharding, PartitionSpec

from paramtree._base.arrays import Array, PyTree
from paramtree._base.axes import align_leading, constrain, explicit_axes, split_on, without_axes
from paramtree._base.mapped import varies_over, vary_like
from paramtree._jaxpr.aliases import carry_positions, count_scan_operands, input_positions
from paramtree._jaxpr.walk import StandIn, Value, Walk, array_of, open_jaxpr


def through_jit(walk: Walk, eqn: JaxprEqn, operands: Sequence[Value]) -> list[Value]:
    """The body joins the caller, and the shardings that the `jit` states become constraints."""
    operands = list(map(_constrained, operands, eqn.params["in_shardings"]))
    results = walk.run(eqn.params["jaxpr"], operands)
    return list(map(_constrained, results, eqn.params["out_shardings"]))


def _constrained(value: Value, sharding: object) -> Value:
    # On Explicit axes, what an inner `jit` states changes no type, and a constraint would.
    if not isinstance(sharding, NamedSharding) or explicit_axes(sharding.mesh):
        return value
    array = constrain(array_of(value), sharding)
    return replace(value, array=array) if isinstance(value, StandIn) else array


def through_checkpoint(walk: Walk, eqn: JaxprEqn, operands: Sequence[Value]) -> list[Value]:
    again = jax.checkpoint(
        lambda operands: walk.run(eqn.params["jaxpr"], operands),
        prevent_cse=bool(np.any(eqn.params["prevent_cse"])),  # It may be one for each operand.
        policy=eqn.params["policy"],
    )
    results: list[Value] = again(operands)
    return results


def inline_checkpoint(walk: Walk, eqn: JaxprEqn, operands: Sequence[Value]) -> list[Value]:
    """The body joins the caller. A barrier keeps XLA from reusing what it is to compute again."""
    operands = list(operands)
    if eqn.params["differentiated"] and np.any(eqn.params["prevent_cse"]):
        groups: dict[object, list[int]] = {}  # A barrier would make all vary over the same axes.
        for n, x in enumerate(operands):
            if isinstance(x, jax.Array):
                groups.setdefault(varies_over(x), []).append(n)
        for group in groups.values():
            tied = lax.optimization_barrier([operands[n] for n in group])
            for n, x in zip(group, tied, strict=True):
                operands[n] = x
    return walk.run(eqn.params["jaxpr"], operands)


class _Kept(NamedTuple):
    """The results of an operation that are stand-ins among its operands, by their positions."""

    stand_ins: Mapping[int, Value]
    n_results: int

    def others(self, results: Sequence[Any]) -> list[Any]:
        return [x for n, x in enumerate(results) if n not in self.stand_ins]

    def around(self, others: Sequence[Value]) -> list[Value]:
        """The inverse of `others`."""
        rest = iter(others)
        kept = self.stand_ins
        return [kept[n] if n in kept else next(rest) for n in range(self.n_results)]


def _must_stay(value: Value) -> bool:
    """Whether `value` cannot be formed. If it can, the body runs on it, with its custom rules."""
    return isinstance(value, StandIn) and value.for_any_use() is None


def _kept_carry(loop: JaxprEqn, body: ClosedJaxpr, carry: Sequence[Value]) -> _Kept:
    """The stand-ins that a loop hands on unchanged."""
    positions = input_positions(open_jaxpr(body))
    own = carry_positions(loop)
    kept = {n: x for n, x in enumerate(carry) if _must_stay(x) and positions[n] == own[n]}
    return _Kept(kept, len(carry))


def through_scan(walk: Walk, eqn: JaxprEqn, operands: Sequence[Value]) -> list[Value]:
    params = eqn.params
    body = params["jaxpr"]
    n_consts, n_carry = count_scan_operands(params)
    consts = operands[:n_consts]
    first = operands[n_consts : n_consts + n_carry]
    xs = list(operands[n_consts + n_carry :])
    for n, x in enumerate(xs):
        if any(len(leaf) != params["length"] for leaf in jax.tree.leaves(x)):
            (xs[n],) = walk.plain([x], "scan")
    kept = _kept_carry(eqn, body, first)

    def step(carry: list[Array], x: list[Value]) -> tuple[list[Array], list[Value]]:
        results = walk.run(body, [*consts, *kept.around(carry), *x])
        return walk.plain(kept.others(results[:n_carry]), "scan"), results[n_carry:]

    last, ys = lax.scan(
        step,
        walk.plain(kept.others(first), "scan"),
        xs,
        length=params["length"],
        reverse=params["reverse"],
        unroll=params["unroll"],
    )
    return [*kept.around(last), *ys]


def through_while(walk: Walk, eqn: JaxprEqn, operands: Sequence[Value]) -> list[Value]:
    params = eqn.params
    body_start = params["cond_nconsts"]
    carry_start = body_start + params["body_nconsts"]
    cond_consts = operands[:body_start]
    body_consts = operands[body_start:carry_start]
    first = operands[carry_start:]
    kept = _kept_carry(eqn, params["body_jaxpr"], first)

    def goes_on(carry: list[Array]) -> Array:
        (answer,) = walk.run(params["cond_jaxpr"], [*cond_consts, *kept.around(carry)])
        return array_of(answer)

    def step(carry: list[Array]) -> list[Array]:
        results = walk.run(params["body_jaxpr"], [*body_consts, *kept.around(carry)])
        return walk.plain(kept.others(results), "while")

    # Under `vmap` each member has a condition of its own, which `while_loop` does not take.
    (condition,) = params["cond_jaxpr"].out_avals
    loop = _while_any if condition.shape else lax.while_loop
    return kept.around(loop(goes_on, step, walk.plain(kept.others(first), "while")))


def _while_any(
    goes_on: Callable[[list[Array]], Array],
    step: Callable[[list[Array]], list[Array]],
    first: list[Array],
) -> list[Array]:
    """Loop while any member goes on. The others keep their part of the carry's leading axes."""

    def step_some(carry: list[Array]) -> list[Array]:
        is_on = goes_on(carry)

        def choose(new: Array, old: Array) -> Array:
            return jax.numpy.where(align_leading(is_on, old), new, old)

        return list(map(choose, step(carry), carry))

    last: list[Array] = lax.while_loop(lambda carry: goes_on(carry).any(), step_some, first)
    return last


def through_cond(walk: Walk, eqn: JaxprEqn, operands: Sequence[Value]) -> list[Value] | None:
    if eqn.params.get("branches_platforms") is not None:
        return None  # `switch` would compile each branch for a platform that it is not meant for.
    index, *inputs = operands
    branches = eqn.params["branches"]
    by_result = zip(*(input_positions(open_jaxpr(branch)) for branch in branches), strict=True)
    agreed = [first if set(others) <= {first} else None for first, *others in by_result]
    kept = _kept_inputs(agreed, inputs)

    def run(branch: ClosedJaxpr) -> list[Array]:
        return walk.plain(kept.others(walk.run(branch, inputs)), "cond")

    return kept.around(lax.switch(index, [partial(run, branch) for branch in branches]))


def _kept_inputs(positions: Sequence[int | None], inputs: Sequence[Value]) -> _Kept:
    """`positions` has for each result that of the input which it is, or `None`."""
    found = {n: inputs[i] for n, i in enumerate(positions) if i is not None}
    return _Kept({n: x for n, x in found.items() if _must_stay(x)}, len(positions))


def through_shard_map(walk: Walk, eqn: JaxprEqn, operands: Sequence[Value]) -> list[Value]:
    params = eqn.params
    mesh = params["mesh"]
    in_specs = params["in_specs"]
    out_specs = params["out_specs"]
    positions = [
        None if i is None or in_specs[i] != spec else i
        for i, spec in zip(input_positions(open_jaxpr(params["jaxpr"])), out_specs, strict=True)
    ]
    kept = _kept_inputs(positions, operands)
    specs = list(map(_specs_within, operands, in_specs))
    not_explicit = set(mesh.axis_names) - explicit_axes(mesh)

    def split_as_stated(value: Value, specs: PyTree) -> Value:
        """On Explicit axes, `shard_map` takes only arrays that are split as its specs say."""
        if not isinstance(value, StandIn):
            return value

        def split(x: Array, spec: PartitionSpec) -> Array:
            if x is value.array:
                return x
            return split_on(x, without_axes(spec, not_explicit), mesh.abstract_mesh)

        placed: Value = jax.tree.map(split, value, specs)
        return placed

    def body(*parts: Value) -> list[Array]:
        alike = [jax.tree.map(partial(vary_like, model=array_of(x)), x) for x in parts]
        return walk.plain(kept.others(walk.run(params["jaxpr"], alike)), "shard_map")

    # JAX 0.10 has renamed this param.
    axis_names = params.get("manual_axes") or params["newly_manual_axes"]
    mapped = jax.shard_map(
        body,
        mesh=mesh,
        in_specs=tuple(specs),
        out_specs=kept.others(out_specs),
        axis_names=axis_names,
        check_vma=params["check_vma"],
    )
    return kept.around(mapped(*map(split_as_stated, operands, specs)))


def _specs_within(value: Value, spec: PartitionSpec) -> PyTree:
    """`spec` for each array in `value`, along the axes that it has in full."""
    if not isinstance(value, StandIn):
        return spec
    entries = getattr(spec, "partitions", spec)

    def of(x: Array) -> PartitionSpec:
        if x is value.array:
            return spec
        rows = zip(entries, x.shape, value.array.shape, strict=False)
        own = [entry if size == full else None for entry, size, full in rows]
        return PartitionSpec(*own, *[None] * (x.ndim - len(own)))

    return jax.tree.map(of, value)
