"""Running initializers: each value depends on the key and its full path, and on nothing else."""

import hashlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from types import FunctionType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from paramtree._base.arrays import Shape, as_array, cast, typed_key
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
