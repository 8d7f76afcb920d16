"""From specs to arrays. Initializers run here, after the model has returned."""

import hashlib
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from types import CellType, FunctionType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from paramtree._base.arrays import NUMBERS, Shape, as_array, cast, typed_key
from paramtree._base.axes import constrain, create_in
from paramtree._base.devices import put, replicated
from paramtree._base.dtypes import DType, castable
from paramtree._base.errors import ArgumentTypeError, StructureError
from paramtree._base.mapped import vary_like
from paramtree._base.messages import printable, shorten
from paramtree._base.tracing import is_tracer, tracing
from paramtree._layout.layout import CACHE_SIZE
from paramtree._tree.params import Params, params_of, read_mapping, same_leaf
from paramtree._tree.spec import Initializer, Spec
from paramtree.sharding._placement import Placement, check_placement


def materialize(
    specs: Mapping[str, Any], key: jax.Array, *, placement: Placement | None = None
) -> Params:
    """The arrays that `specs` describe.

    Args:
        specs: From path to `Spec`, flat or nested.
        key: One random key. Each variable folds a 64-bit hash of its path into it.
        placement: Create each variable in its sharding. The values are the same without it.

    Returns:
        `Params` with the paths, shapes, dtypes and tags of `specs`.

    Raises:
        ArgumentTypeError: If a leaf is no `Spec`, or has no initializer.

    Examples:
        >>> table = {"w": pt.Spec((2,), jnp.float32, pt.initializers.ones())}
        >>> pt.materialize(table, jax.random.key(0))["w"]
        Array([1., 1.], dtype=float32)
    """
    (layout, table), key = read_mapping(specs, "materialize"), typed_key(key, "materialize")
    for path, spec in zip(layout.buffer_names, table, strict=True):
        if not isinstance(spec, Spec) or not callable(spec.init):
            raise ArgumentTypeError(
                f"materialize: '{shorten(path)}' has no initializer. Describe it as "
                "pt.Spec(shape, dtype, init), with an init such as pt.initializers.zeros()."
            )
    shardings: list[Any] = [None] * len(table)
    if placement is not None:
        shapes = [spec.shape for spec in table]
        shardings = check_placement(placement, "materialize")._of_paths(layout, shapes)
    return params_of(layout, draw_all(key, layout.paths, table, shardings))


# Running initializers: each value depends on the key and its full path, and on nothing else.

_RESULT = "the initial value"


@dataclass(frozen=True)
class Stacked:
    """`init` for each slice along the first `ndim` axes, with the slice's index in its key."""

    init: Initializer
    ndim: int

    def __call__(self, key: jax.Array, shape: Shape, dtype: DType) -> Any:
        inner = Stacked(self.init, self.ndim - 1) if self.ndim > 1 else self.init

        def draw(index: jax.Array) -> jax.Array:
            return as_array(_RESULT, inner(jax.random.fold_in(key, index), shape[1:], dtype))

        return jax.vmap(draw)(jnp.arange(shape[0], dtype=jnp.uint32))


def draw_all(
    key: jax.Array,
    paths: Sequence[str],
    specs: Sequence[Spec],
    shardings: Sequence[Any],
    *,
    stream: str = "",
    apart: bool = False,
) -> list[Any]:
    """An array for each spec, in its sharding. Each `stream` has values of its own.

    Inside a trace, equal specs share a loop, unless they are to be drawn `apart`.
    """
    groups: dict[_Draw, list[int]] = {}
    for i, (spec, sharding) in enumerate(zip(specs, shardings, strict=True)):
        assert spec.init is not None
        draw = _Draw(_identity(spec.init), spec.shape, spec.dtype, sharding, spec.init)
        groups.setdefault(draw, []).append(i)
    leaves: list[Any] = [None] * len(specs)
    for draw, members in groups.items():
        words = np.stack([_hash(stream + paths[i]) for i in members])
        try:
            for i, leaf in zip(members, draw.many(key, words, apart), strict=True):
                leaves[i] = leaf
        except Exception as error:
            error.add_note(f"While initializing '{printable(paths[members[0]])}'.")
            raise
    return leaves


def _hash(path: str) -> Any:
    """The first 64 bits of the path's SHA-256, as two words. Changing this changes every value."""
    digest = hashlib.sha256(path.encode("utf-8", "surrogatepass")).digest()
    return np.frombuffer(digest[:8], ">u4").astype(np.uint32)


@dataclass(frozen=True)
class _Draw:
    """All that decides the program for a variable. Variables that agree in it share one."""

    identity: Hashable
    shape: Shape
    dtype: Any
    sharding: Any
    init: Initializer = field(compare=False)

    @property
    def is_plain(self) -> bool:
        return is_plain(self.init.init if isinstance(self.init, Stacked) else self.init)

    def __call__(self, key: Any, words: Any) -> Any:
        create = self._create if self.sharding is None else create_in(self._create, self.sharding)
        return create(jax.random.fold_in(jax.random.fold_in(key, words[0]), words[1]))

    def _create(self, key: Any) -> Any:
        value = as_array(_RESULT, self.init(key, self.shape, self.dtype))
        if value.shape != self.shape or not castable(value.dtype, self.dtype):
            raise StructureError(
                f"An initializer returned {value.dtype} {value.shape} for a variable of "
                f"{self.dtype} {self.shape}. It must use the shape and dtype that it is given."
            )
        return vary_like(cast(value, self.dtype), key)  # Zeros too, for a seed on each device.

    def many(self, key: Any, words: Any, apart: bool) -> list[Any]:
        if not tracing():
            # Any other function may hold arrays or change, so its program is not kept.
            program = (_program if self.is_plain else _program.__wrapped__)(self)
            if self.sharding is not None:
                key = put(key, replicated(self.sharding))
            return [program(key, row) for row in words]
        if apart or len(words) == 1:
            return [self(key, row) for row in words]
        # Inside `jit`, separate draws would each be compiled.
        leaves = list(jnp.unstack(lax.map(partial(self, key), words)))
        return leaves if self.sharding is None else [constrain(x, self.sharding) for x in leaves]


@lru_cache(CACHE_SIZE)
def _program(draw: _Draw) -> Callable[..., Any]:
    # Even an unused key gives a device. But with `keep_unused`, JAX 0.12 holds on to closures.
    return jax.jit(draw.__call__, out_shardings=draw.sharding, keep_unused=draw.is_plain)


def _identity(init: Any) -> Hashable:
    """Equal for initializers that compute the same, such as two `jax.nn.initializers.normal()`."""
    identity: Any = init
    try:
        if isinstance(init, Stacked):
            identity = (_identity(init.init), init.ndim)
        elif isinstance(init, FunctionType):
            hash(values := tuple(closed_over(init)))
            # Equal values may compute otherwise, as 1 and 1.0 do, or 0.0 and -0.0.
            identity = id(init.__code__), id(init.__globals__), values, repr(values)
        hash(identity)
    except (TypeError, ValueError):
        return id(init)
    return identity  # type: ignore[no-any-return]


# Keeping each initializer as it was at its `s.param`.


class TracedInitializerError(ArgumentTypeError):
    """An initializer holds a tracer of the pass that records the specs."""


def is_plain(init: Any) -> bool:
    """Whether `init` is ours or JAX's, and holds no array, tracer or other object."""
    module = getattr(init, "__module__", None) or ""
    if isinstance(init, FunctionType):
        values = closed_over(init) if module.startswith("jax.") else [init]
    else:
        values = init.args if module == "paramtree.initializers" else [init]
    return all(isinstance(x, (*NUMBERS, str, type, np.dtype)) for x in jax.tree.leaves(values))


def closed_over(fn: FunctionType) -> list[Any]:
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
        self._path, self._spec, self.init = path, spec, init if plain else _detach(init)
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


def _detach(init: Any) -> Any:
    """Copy `init` with the values that it closes over now, such as the variable of a loop."""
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
        self._facts = list(_facts(traced))

    def is_same(self, other: "Computation") -> bool:
        ours, theirs = self._facts, other._facts
        with jax.core.eval_context():  # The data of a key would be traced otherwise.
            return len(ours) == len(theirs) and all(map(same_leaf, ours, theirs))


def _facts(x: Any) -> Iterator[Any]:
    """A jaxpr, a constant or the settings of an operation, as arrays, numbers and text."""
    if isinstance(x, (Jaxpr, ClosedJaxpr)):
        yield from _facts(list(getattr(x, "consts", ())))
        yield from _facts_of_jaxpr(getattr(x, "jaxpr", x))
    elif isinstance(x, (tuple, list)):
        yield len(x)
        for part in x:
            yield from _facts(part)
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
        return _facts([a.val if isinstance(a, Literal) else f"#{numbers[a]}" for a in atoms])

    for eqn in jaxpr.eqns:
        yield eqn.primitive.name
        yield from operands(eqn.invars)
        yield from _facts(sorted(eqn.params.items()))
        for var in eqn.outvars:
            numbers[var] = len(numbers)
    yield from operands(jaxpr.outvars)
