"""How a traced step computes each leaf's update, as a value that the order of leaves leaves alone.

A sum over all leaves is another computation in each order, and so is each leaf's random key. So
all such values count as one and the same, and only what is done to a single leaf is told apart.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

from paramtree._base.dtypes import is_key
from paramtree._base.tracing import is_concrete
from paramtree._model.materialize import facts


class Formula(NamedTuple):
    digest: int
    leaf: str | None = None  # The one that it is computed from, if any.


_OF_ALL = Formula(0)
_FOLDS = ("add", "max", "min", "and", "or")


def formulas(traced: Any, leaves: Sequence[str]) -> list[Formula]:
    """One for each output of a closed jaxpr. `leaves` names the leaf that each input belongs to."""
    return _run(traced, [Formula(n + 1, leaf) for n, leaf in enumerate(leaves)])


def _run(closed: Any, inputs: Sequence[Formula]) -> list[Formula]:
    jaxpr, constants = closed.jaxpr, [Formula(_digest(x)) for x in closed.consts]
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

    def read(atoms: Any) -> list[Formula]:
        return [Formula(_digest(a.val)) if isinstance(a, Literal) else known[a] for a in atoms]

    for eqn in jaxpr.eqns:
        known.update(zip(eqn.outvars, _results(eqn, read(eqn.invars)), strict=True))
    return read(jaxpr.outvars)


def _results(eqn: Any, operands: list[Formula]) -> list[Formula]:
    name, first = eqn.primitive.name, eqn.outvars[0].aval if eqn.outvars else None
    if name == "jit":
        return _run(eqn.params["jaxpr"], operands)
    if name == "cond":
        branches = [_run(branch, operands[1:]) for branch in eqn.params["branches"]]
        return [_combined(name, own) for own in zip(*branches, strict=True)]
    if first is None or is_key(first.dtype) or (name in _FOLDS and _folds_all(first, operands)):
        return [_OF_ALL] * len(eqn.outvars)
    settings = _digest(sorted(eqn.params.items()))
    return [_combined((name, settings, n), operands) for n in range(len(eqn.outvars))]


def _folds_all(result: Any, operands: list[Formula]) -> bool:
    return not result.shape and _OF_ALL in operands


def _combined(operation: Any, operands: Iterable[Formula]) -> Formula:
    operands = tuple(operands)
    leaves = {own.leaf for own in operands} - {None}
    if len(leaves) > 1 or (not leaves and _OF_ALL in operands):
        return _OF_ALL
    return Formula(hash((operation, operands)), next(iter(leaves), None))


def _digest(x: Any) -> int:
    return hash(tuple(map(_hashable, facts(x))))


def _hashable(fact: Any) -> Any:
    if isinstance(fact, jax.Array) and (is_key(fact.dtype) or not is_concrete(fact)):
        return None if is_concrete(fact) else id(fact)
    if isinstance(fact, jax.Array) and not fact.is_fully_addressable:
        return id(fact)
    return np.asarray(fact).tobytes() if hasattr(fact, "shape") else fact
