"""Initializers run after the model has returned. This keeps each as it was at its `s.param`."""

import re
from collections.abc import Iterator
from types import CellType, FunctionType
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from paramtree._base.devices import is_tracer
from paramtree._base.dtypes import NUMBERS
from paramtree._base.errors import ArgumentTypeError, printable, shorten
from paramtree._tree.params import same_leaf
from paramtree._tree.spec import Spec

# Initializers run after the model has returned. This keeps each as it was at its `s.param`.


class TracedInitializerError(ArgumentTypeError):
    """An initializer holds a tracer of the pass that records the specs."""


def is_plain(init: Any) -> bool:
    """Whether `init` is ours or JAX's, and holds no array, tracer or other object."""
    module = getattr(init, "__module__", None) or ""
    if isinstance(init, FunctionType):
        values = held(init) if module.startswith("jax.") else [init]
    else:
        values = init.args if module == "paramtree.initializers" else [init]
    return all(isinstance(x, (*NUMBERS, str, type, np.dtype)) for x in jax.tree.leaves(values))


def held(fn: FunctionType) -> list[Any]:
    """The values that `fn` closes over, and its defaults."""
    cells = [cell.cell_contents for cell in fn.__closure__ or ()]
    return [*cells, *(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values()]


def check_initializer(what: str, init: Any) -> None:
    if not callable(init):
        raise ArgumentTypeError(
            f"{what}: init is a function (key, shape, dtype) -> array, not a "
            f"{type(init).__name__}. For a fixed value use pt.initializers.constant(value)."
        )
    if isinstance(init, FunctionType) and init.__module__ == "paramtree.initializers":
        raise ArgumentTypeError(
            f"{what}: call it first, as in pt.initializers.{init.__name__}("
            f"{'value' if init.__name__ == 'constant' else ''})."
        )


class Deferred:
    """An initializer, checked to still work after the trace that made it has ended."""

    def __init__(self, path: str, init: Any, spec: Spec) -> None:
        check_initializer(f"'{shorten(path)}'", init)
        plain = is_plain(init)
        self._path, self._spec, self.init = path, spec, init if plain else _detached(init)
        self._first = None if plain else self._computation()

    def check_unchanged(self) -> None:
        if self._first is not None and not self._first.is_same(self._computation()):
            raise ArgumentTypeError(
                f"The initializer of '{shorten(self._path)}' computes something else on a second "
                "call: it reads a value that has changed since s.param, or draws without its key. "
                "Bind such a value itself, not what holds it, with functools.partial, and "
                "draw with jax.random."
            )

    def _computation(self) -> "Computation":
        try:
            draw = jax.make_jaxpr(lambda key: self.init(key, self._spec.shape, self._spec.dtype))
            traced = draw(jax.eval_shape(jax.random.key, 0))
        except Exception as error:
            error.add_note(f"While initializing '{printable(self._path)}'.")
            raise
        if any(map(is_tracer, traced.consts)):
            raise TracedInitializerError(
                f"The initializer of '{shorten(self._path)}' depends on the model's inputs or "
                "variables, which have no values during init. Give it a constant, and set the "
                "value afterwards with p.set."
            )
        return Computation(traced)


def _detached(init: Any) -> Any:
    """`init` with the values that it closes over now, such as the variable of a loop."""
    if not isinstance(init, FunctionType) or not init.__closure__:
        return init
    cells = tuple(c if c == CellType() else CellType(c.cell_contents) for c in init.__closure__)
    copy = FunctionType(init.__code__, init.__globals__, init.__name__, init.__defaults__, cells)
    copy.__kwdefaults__ = init.__kwdefaults__
    return copy


# A traced computation as plain values, so that two of them can be compared.

_ADDRESS = re.compile(r"0x[0-9a-fA-F]+")


class Computation:
    """The operations of a jaxpr and of all within it, with their wiring, settings and constants."""

    def __init__(self, traced: ClosedJaxpr) -> None:
        self._facts = list(facts(traced))

    def is_same(self, other: "Computation") -> bool:
        ours, theirs = self._facts, other._facts
        with jax.core.eval_context():  # The data of a key would be traced otherwise.
            return len(ours) == len(theirs) and all(map(same_leaf, ours, theirs))


def facts(x: Any) -> Iterator[Any]:
    """A jaxpr, a constant or the settings of an operation, as arrays, numbers and text."""
    if isinstance(x, (Jaxpr, ClosedJaxpr)):
        yield from facts(list(getattr(x, "consts", ())))
        yield from _facts_of_jaxpr(getattr(x, "jaxpr", x))
    elif isinstance(x, (tuple, list)):
        yield len(x)
        for part in x:
            yield from facts(part)
    elif isinstance(x, jax.Array):
        yield x
    elif hasattr(x, "__array__") and not isinstance(x, type):
        yield np.array(x)  # A copy: the model may go on to change it in place.
    else:
        # A trace makes new functions for derivative rules and callbacks. They count by name.
        yield _ADDRESS.sub("", repr(x))


def _facts_of_jaxpr(jaxpr: Any) -> Iterator[Any]:
    numbers = {var: n for n, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def operands(atoms: Any) -> Iterator[Any]:
        return facts([a.val if isinstance(a, Literal) else f"#{numbers[a]}" for a in atoms])

    for eqn in jaxpr.eqns:
        yield eqn.primitive.name
        yield from operands(eqn.invars)
        yield from facts(sorted(eqn.params.items()))
        for var in eqn.outvars:
            numbers[var] = len(numbers)
    yield from operands(jaxpr.outvars)
