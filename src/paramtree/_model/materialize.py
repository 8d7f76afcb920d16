"""Running initializers: each value depends on the key and its full path, and on nothing else.

There is one program for each shape. One program with a generator for each leaf compiles far more
slowly.
"""

import hashlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from types import FunctionType

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding

from paramtree._base.arrays import (
    AnyArray,
    Array,
    HostArray,
    PyTree,
    Shape,
    as_array,
    cast,
    typed_key,
)
from paramtree._base.axes import constrain, create_in
from paramtree._base.devices import put
from paramtree._base.dtypes import DType, castable
from paramtree._base.errors import ArgumentTypeError, StructureError
from paramtree._base.mapped import vary_like
from paramtree._base.messages import printable, shorten
from paramtree._base.shardings import replicated
from paramtree._base.tracing import tracing
from paramtree._layout.layout import CACHE_SIZE
from paramtree._model.deferred import closed_over, is_plain
from paramtree._tree.params import Params, params_of
from paramtree._tree.path_mapping import read_mapping
from paramtree._tree.spec import Initializer, Spec
from paramtree.sharding._placement import Placement, check_placement


def materialize(
    specs: Mapping[str, PyTree], key: jax.Array, *, placement: Placement | None = None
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
    layout, leaves = read_mapping(specs, "materialize")
    key = typed_key(key, "materialize")
    table = list(map(_check_spec, layout.buffer_names, leaves))
    shardings: Sequence[NamedSharding | None] = [None] * len(table)
    if placement is not None:
        shapes = [spec.shape for spec in table]
        shardings = check_placement(placement, "materialize")._of_paths(layout, shapes)
    return params_of(layout, draw_all(key, layout.paths, table, shardings))


def _check_spec(path: str, spec: object) -> Spec:
    if not isinstance(spec, Spec) or not callable(spec.init):
        raise ArgumentTypeError(
            f"materialize: '{shorten(path)}' has no initializer. Describe it as "
            "pt.Spec(shape, dtype, init), with an init such as pt.initializers.zeros()."
        )
    return spec


_RESULT = "the initial value"  # What errors call the result of an initializer.


@dataclass(frozen=True)
class Stacked:
    """`init` for each slice along the first `ndim` axes, with the slice's index in its key."""

    init: Initializer
    ndim: int

    def __call__(self, key: jax.Array, shape: Shape, dtype: DType) -> Array:
        count = shape[0]
        one_slice = shape[1:]
        inner = Stacked(self.init, self.ndim - 1) if self.ndim > 1 else self.init

        def draw(index: jax.Array) -> jax.Array:
            return as_array(_RESULT, inner(jax.random.fold_in(key, index), one_slice, dtype))

        return jax.vmap(draw)(jnp.arange(count, dtype=jnp.uint32))


def draw_all(
    key: jax.Array,
    paths: Sequence[str],
    specs: Sequence[Spec],
    shardings: Sequence[NamedSharding | None],
    *,
    stream: str = "",
    apart: bool = False,
) -> list[Array]:
    """An array for each spec, in its sharding. Each `stream` has values of its own.

    Inside a trace, equal specs share a loop, unless they are to be drawn `apart`.
    """
    groups: dict[_Draw, list[int]] = {}
    for i, (spec, sharding) in enumerate(zip(specs, shardings, strict=True)):
        assert spec.init is not None
        draw = _Draw(_identity(spec.init), spec.shape, spec.dtype, sharding, spec.init)
        groups.setdefault(draw, []).append(i)
    leaves: dict[int, Array] = {}
    for draw, members in groups.items():
        names = [paths[i] for i in members]
        hashes = np.stack([_hash(stream + path) for path in names])
        try:
            leaves.update(zip(members, draw.many(key, hashes, apart=apart), strict=True))
        except Exception as error:
            error.add_note(f"While initializing '{printable(names[0])}'.")
            raise
    return [leaves[i] for i in range(len(specs))]


def _hash(path: str) -> HostArray:
    """The first 64 bits of the path's SHA-256, as two words. Changing this changes every value."""
    digest = hashlib.sha256(path.encode("utf-8", "surrogatepass")).digest()
    return np.frombuffer(digest[:8], ">u4").astype(np.uint32)


@dataclass(frozen=True)
class _Draw:
    """All that decides the program for a variable. Variables that agree in it share one."""

    identity: Hashable  # It stands for `init` in comparisons.
    shape: Shape
    dtype: DType
    sharding: NamedSharding | None
    init: Initializer = field(compare=False)

    @property
    def is_plain(self) -> bool:
        return is_plain(self.init.init if isinstance(self.init, Stacked) else self.init)

    def __call__(self, key: Array, words: AnyArray) -> Array:
        """The variable whose path has the hash `words`."""
        key = jax.random.fold_in(key, words[0])
        key = jax.random.fold_in(key, words[1])
        if self.sharding is None:
            return self._create(key)
        return create_in(self._create, self.sharding)(key)

    def _create(self, key: Array) -> Array:
        value = as_array(_RESULT, self.init(key, self.shape, self.dtype))
        if value.shape != self.shape or not castable(value.dtype, self.dtype):
            raise StructureError(
                f"An initializer returned {value.dtype} {value.shape} for a variable of "
                f"{self.dtype} {self.shape}. It must use the shape and dtype that it is given."
            )
        # With a key for each device of a `shard_map`, each has a model of its own. So even a value
        # that ignores the key, such as zeros, has to be typed as varying.
        return vary_like(cast(value, self.dtype), key)

    def many(self, key: Array, hashes: HostArray, *, apart: bool) -> list[Array]:
        """A variable for each row of `hashes`."""
        if not tracing():
            # An initializer that is not plain may hold arrays or change, so no cache keeps it.
            program = _cached_program(self) if self.is_plain else _program(self)
            if self.sharding is not None:
                key = put(key, replicated(self.sharding))
            return [program(key, words) for words in hashes]
        if apart or len(hashes) == 1:
            return [self(key, words) for words in hashes]
        # Inside `jit`, XLA would compile each separate draw, and it compiles a loop's body once.
        leaves = jnp.unstack(lax.map(partial(self, key), hashes))
        if self.sharding is None:
            return list(leaves)
        return [constrain(x, self.sharding) for x in leaves]


def _program(draw: _Draw) -> Callable[[Array, HostArray], Array]:
    # `keep_unused` lets even a key that is not read choose the device. But JAX 0.12 then keeps the
    # function's closure alive, so it is only for initializers that hold no arrays.
    return jax.jit(draw.__call__, out_shardings=draw.sharding, keep_unused=draw.is_plain)


_cached_program = lru_cache(CACHE_SIZE)(_program)


def _identity(init: Initializer) -> Hashable:
    """Equal for initializers that compute the same, such as two `jax.nn.initializers.normal()`."""
    if isinstance(init, Stacked):
        return _identity(init.init), init.ndim
    try:
        if not isinstance(init, FunctionType):
            hash(init)
            return init
        values = tuple(closed_over(init))
        hash(values)
        # The text tells equal values apart that compute otherwise: 1 and 1.0, or 0.0 and -0.0.
        return id(init.__code__), id(init.__globals__), values, repr(values)
    except (TypeError, ValueError):  # It holds what has no hash, or a variable without a value.
        return id(init)
