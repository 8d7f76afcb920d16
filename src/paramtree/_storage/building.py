"""`build=`: a tree that is traced, and of which only some buffers are ever computed."""

import inspect
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import jax

from paramtree._base.arrays import Array, PyTree
from paramtree._base.axes import on_auto_axes, on_mesh
from paramtree._base.errors import ArgumentTypeError
from paramtree._base.messages import shorten
from paramtree._base.shardings import out_shardings
from paramtree._base.tracing import is_tracer
from paramtree._exec.flat import AnyFlat
from paramtree._layout.layout import Buffers
from paramtree._tree.inventory import Inventory, Restored

_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


class Builder:
    """A function that makes a tree.

    Attributes:
        like: That tree, with abstract shapes for what the function would compute.
    """

    def __init__(self, build: Callable[[], PyTree], *, is_placed: bool) -> None:
        """With `is_placed`, the shardings that `build` would give do not count."""
        try:
            inspect.signature(build).bind()
        except TypeError:
            raise ArgumentTypeError(
                f"load: build is a {shorten(type(build).__name__)} that cannot be called without "
                "arguments. Pass build=lambda: Model(...), or pass the tree itself as like=."
            ) from None
        traces = []

        def trace() -> dict[int, Array]:
            """The computed buffers by position. Settings and functions cannot leave a `jit`."""
            tree = Inventory(build(), "load")
            tree.check_rebuild()
            if not tree.flat.buffers:
                raise ArgumentTypeError("load: build gave no arrays. Let it return the tree.")
            computed = {n: x for n, x in enumerate(tree.flat.buffers) if is_tracer(x)}
            shapes = {n: _abstract(x) for n, x in computed.items()}
            arrays = computed.values()
            is_typed = any(map(on_mesh, arrays)) and not any(map(on_auto_axes, arrays))
            traces.append((_with_buffers(tree, shapes), shapes, is_typed))
            return computed

        self._program = jax.jit(trace)
        try:
            traced = self._program.trace()
        except (TypeError, IndexError) as error:
            # For a shape that is traced, JAX has no error class of its own.
            if not isinstance(error, _NEEDS_VALUES) and "concrete values" not in str(error):
                raise
            raise ArgumentTypeError(
                f"load: build is traced, and it needs the value of an array that it computes "
                f"({shorten(str(error).splitlines()[0], 200)}).\nCompute sizes and tables with "
                "Python or NumPy, or make the tree first and pass it as like=."
            ) from error
        self.like, self._shapes, is_typed = traces[0]
        # A type shows a split only over Explicit axes. Any other is known to the compiler alone.
        if not is_placed and not is_typed and jax.device_count() > 1:
            found = traced.lower().compile().output_shardings.items()
            shapes = {n: self._shapes[n].update(sharding=s) for n, s in found if s.num_devices > 1}
            self.like = _with_buffers(Inventory(self.like, "load"), shapes)

    def complete(self, flat: AnyFlat, read: Container[str], shardings: Sequence[Any]) -> AnyFlat:
        """Give values to the abstract buffers of `like` that hold a leaf which is not `read`."""
        paths, groups = flat.layout.paths, flat.layout.groups
        needed = [n for n in self._shapes if any(paths[i] not in read for i in groups[n])]
        if not needed:
            return flat

        def compute() -> Buffers:
            return tuple(map(self._program().__getitem__, needed))

        values = jax.jit(compute, out_shardings=out_shardings([shardings[n] for n in needed]))()
        return flat.with_buffers(_replace(flat.buffers, dict(zip(needed, values, strict=True))))


def _abstract(x: Array) -> jax.ShapeDtypeStruct:
    sharding = jax.typeof(x).sharding if on_mesh(x) else None
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)


def _replace(buffers: Buffers, new: Mapping[int, Array]) -> Buffers:
    return tuple(new.get(n, x) for n, x in enumerate(buffers))


def _with_buffers(tree: Inventory, new: Mapping[int, Array]) -> PyTree:
    return tree.rebuild(tree.flat.rebuild(_replace(tree.flat.buffers, new)), Restored())
