"""Keeping each initializer as it was at its `s.param`.

Initializers run only after the model has returned. By then, a value that one reads may have
changed, or may be a tracer whose trace has ended.
"""

from types import CellType, FunctionType

import jax
import numpy as np

from paramtree._base.arrays import NUMBERS
from paramtree._base.errors import ArgumentTypeError
from paramtree._base.messages import printable, shorten
from paramtree._base.tracing import is_tracer
from paramtree._model.computation import Computation
from paramtree._tree.spec import Initializer, Spec

# That module stands above this package, which therefore cannot import it.
_OUR_INITIALIZERS = "paramtree.initializers"
_PLAIN_TYPES = (*NUMBERS, str, type, np.dtype)


class TracedInitializerError(ArgumentTypeError):
    """An initializer holds a tracer of the pass that records the specs."""


def is_plain(init: object) -> bool:
    """Whether `init` is ours or JAX's, and holds no array, tracer or other object."""
    module = getattr(init, "__module__", None) or ""
    if isinstance(init, FunctionType) and module.startswith("jax."):
        held = closed_over(init)
    elif not isinstance(init, FunctionType) and module == _OUR_INITIALIZERS:
        held = getattr(init, "args", [init])
    else:
        held = [init]
    return all(isinstance(x, _PLAIN_TYPES) for x in jax.tree.leaves(held))


def closed_over(fn: FunctionType) -> list[object]:
    """The values that `fn` closes over, and its defaults."""
    cells = [cell.cell_contents for cell in fn.__closure__ or ()]
    defaults = fn.__defaults__ or ()
    keyword_defaults = fn.__kwdefaults__ or {}
    return [*cells, *defaults, *keyword_defaults.values()]


def check_initializer(what: str, init: object) -> None:
    if not callable(init):
        raise ArgumentTypeError(
            f"{what}: init is a function (key, shape, dtype) -> array, not a "
            f"{type(init).__name__}. For a fixed value use pt.initializers.constant(value)."
        )
    if isinstance(init, FunctionType) and init.__module__ == _OUR_INITIALIZERS:
        argument = "value" if init.__name__ == "constant" else ""
        raise ArgumentTypeError(
            f"{what}: call it first, as in pt.initializers.{init.__name__}({argument})."
        )


class Deferred:
    """An initializer, checked to still work after the trace that made it has ended."""

    def __init__(self, path: str, init: Initializer, spec: Spec) -> None:
        check_initializer(f"'{shorten(path)}'", init)
        self._path = path
        self._spec = spec
        self.init = init
        self._first: Computation | None = None  # A plain initializer cannot change, and has none.
        if not is_plain(init):
            self.init = _detach(init)
            self._first = self._computation()

    def check_unchanged(self) -> None:
        if self._first is not None and not self._first.is_same(self._computation()):
            raise ArgumentTypeError(
                f"The initializer of '{shorten(self._path)}' computes something else on a second "
                "call: it reads a value that has changed since s.param, or draws without its key. "
                "Bind such a value itself, not what holds it, with functools.partial, and "
                "draw with jax.random."
            )

    def _computation(self) -> Computation:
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


def _detach(init: Initializer) -> Initializer:
    """Copy `init` with the values that it closes over now, such as the variable of a loop."""
    if not isinstance(init, FunctionType) or not init.__closure__:
        return init
    cells = tuple(map(_copy_cell, init.__closure__))
    copy = FunctionType(init.__code__, init.__globals__, init.__name__, init.__defaults__, cells)
    copy.__kwdefaults__ = init.__kwdefaults__
    return copy


def _copy_cell(cell: CellType) -> CellType:
    # An empty cell is a variable that gets its value later, so it has to stay shared.
    is_empty = cell == CellType()
    return cell if is_empty else CellType(cell.cell_contents)
