"""A traced computation as plain values, so that two of them can be compared."""

import re
from collections.abc import Iterable, Iterator

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from paramtree._jaxpr.aliases import Atom
from paramtree._tree.path_mapping import same_leaf

_ADDRESS = re.compile(r"0x[0-9a-fA-F]+")


class Computation:
    """The operations of a jaxpr and of all within it, with their wiring, params and constants."""

    def __init__(self, traced: ClosedJaxpr) -> None:
        self._facts = list(_facts(traced))

    def is_same(self, other: "Computation") -> bool:
        if len(self._facts) != len(other._facts):
            return False
        # Within the caller's trace, the data of a constant key would be a tracer, without a value.
        with jax.core.eval_context():
            return all(map(same_leaf, self._facts, other._facts))


def _facts(x: object) -> Iterator[object]:
    """A jaxpr, a constant or the params of an operation, as arrays, numbers and text."""
    if isinstance(x, (Jaxpr, ClosedJaxpr)):
        yield from _facts(list(getattr(x, "consts", ())))
        yield from _facts_of_jaxpr(x.jaxpr if isinstance(x, ClosedJaxpr) else x)
    elif isinstance(x, (tuple, list)):
        yield len(x)
        for part in x:
            yield from _facts(part)
    elif isinstance(x, jax.Array):
        yield x
    elif hasattr(x, "__array__") and not isinstance(x, type):
        yield np.array(x)  # A copy: the model may go on to change it in place.
    else:
        # Each trace makes new functions for derivative rules and callbacks. With their addresses
        # in the text, no two traces would be equal.
        yield _ADDRESS.sub("", repr(x))


def _facts_of_jaxpr(jaxpr: Jaxpr) -> Iterator[object]:
    # Each trace has variables of its own, so they count by the order in which they appear.
    numbers = {var: n for n, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def operands(atoms: Iterable[Atom]) -> Iterator[object]:
        return _facts([a.val if isinstance(a, Literal) else f"#{numbers[a]}" for a in atoms])

    for eqn in jaxpr.eqns:
        yield eqn.primitive.name
        yield from operands(eqn.invars)
        yield from _facts(sorted(eqn.params.items()))
        for var in eqn.outvars:
            numbers[var] = len(numbers)
    yield from operands(jaxpr.outvars)
