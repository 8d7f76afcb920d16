"""Running a traced function again, with stand-ins in the place of some of its arrays."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import jax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from paramtree._base.arrays import Array
from paramtree._jaxpr.aliases import Atom


@dataclass(frozen=True, eq=False)
class StandIn:
    """Takes the place of a leaf, or of what some operations have made of it.

    A subclass is a pytree. Its other arrays start with the axes of `array`, or with 1 for an axis
    that they do not vary along, so that a `scan` or a `shard_map` can cut them all alike.

    Attributes:
        array: It has the type of the value that this stands for.
        path: That of the leaf.
    """

    array: Array
    path: str = field(metadata={"static": True})

    def for_any_use(self) -> Array | None:
        """The value that this stands for, or `None` if only the rules may use it."""
        return None


Value: TypeAlias = Array | StandIn
# Gives the results of an operation that has a stand-in among its operands, or `None` if it cannot.
Rule: TypeAlias = Callable[["Walk", JaxprEqn, Sequence[Any]], Sequence[Value] | None]


class Walk:
    """One run of a jaxpr. An operation on arrays runs as it is, and one on a stand-in by its rule.

    Args:
        rules: By the name of the primitive.
        everywhere: Ask them for operations on arrays too, so that they can make stand-ins.

    Attributes:
        other_uses: By path, the first use of a stand-in that no rule took. Such a use gets the
            stand-in's `array`, so the results are then right only in their types.
    """

    def __init__(self, rules: Mapping[str, Rule], *, everywhere: bool = False) -> None:
        self._rules = rules
        self._everywhere = everywhere
        self.other_uses: dict[str, str] = {}

    def run(self, traced: Jaxpr | ClosedJaxpr, operands: Sequence[Value]) -> list[Value]:
        jaxpr = open_jaxpr(traced)
        values = dict(zip(jaxpr.constvars, getattr(traced, "consts", ()), strict=True))
        values.update(zip(jaxpr.invars, operands, strict=True))

        def read(atom: Atom) -> Any:
            return atom.val if isinstance(atom, Literal) else values[atom]

        for eqn in jaxpr.eqns:
            with _context_of(eqn):
                results = self._apply(eqn, list(map(read, eqn.invars)))
            values.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _apply(self, eqn: JaxprEqn, operands: Sequence[Value]) -> Sequence[Value]:
        name = eqn.primitive.name
        is_asked = self._everywhere or any(isinstance(x, StandIn) for x in operands)
        if is_asked and name in self._rules:
            results = self._rules[name](self, eqn, operands)
            if results is not None:
                return results
        return bind(eqn, self.plain(operands, name))

    def plain(self, values: Sequence[Value], use: str) -> list[Array]:
        """`values` as arrays, for a `use` that takes no stand-ins."""
        arrays = []
        for value in values:
            if not isinstance(value, StandIn):
                arrays.append(value)
            elif (allowed := value.for_any_use()) is not None:
                arrays.append(allowed)
            else:
                self.other_uses.setdefault(value.path, use)
                arrays.append(value.array)
        return arrays


def open_jaxpr(traced: Jaxpr | ClosedJaxpr) -> Jaxpr:
    return traced.jaxpr if isinstance(traced, ClosedJaxpr) else traced


def type_of_atom(atom: Atom) -> jax.core.ShapedArray:
    assert isinstance(atom.aval, jax.core.ShapedArray)
    return atom.aval


def array_of(value: Value) -> Array:
    return value.array if isinstance(value, StandIn) else value


def bind(eqn: JaxprEqn, operands: Sequence[Value], **changes: object) -> list[Array]:
    """Apply the operation of `eqn` to the arrays of `operands`, with `changes` to its params."""
    params = eqn.primitive.get_bind_params(eqn.params | changes)
    functions = ()
    if isinstance(params, tuple):  # Before JAX 0.10, a call's functions go in front.
        functions, params = params
    results = eqn.primitive.bind(*functions, *map(array_of, operands), **params)
    return list(results) if eqn.primitive.multiple_results else [results]


@contextmanager
def _context_of(eqn: JaxprEqn) -> Iterator[None]:
    """The mesh and the options that `eqn` was traced under, and its place in the user's code."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    place = source_info_util.user_context(eqn.source_info.traceback, name_stack=names)
    with place, eqn.ctx.manager:
        yield


def evaluate(traced: ClosedJaxpr, operands: Sequence[Array]) -> list[Array]:
    """Run a jaxpr as it is."""
    results = jax.core.eval_jaxpr(traced.jaxpr, traced.consts, *operands)
    # A result that JAX has folded to a constant comes as a Python or NumPy value.
    return [x if isinstance(x, jax.Array) else jax.numpy.asarray(x) for x in results]
