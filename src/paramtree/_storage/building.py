"""`build=`: a tree that is traced, and of which only some buffers are ever computed."""

import inspect
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import jax
from jax.sharding import Sharding

from paramtree._base.arrays import Array, PyTree
from paramtree._base.axes import on_auto_axes, on_mesh
from paramtree._base.errors import ArgumentTypeError
from paramtree._base.messages import shorten
from paramtree._base.shardings import out_shardings
from paramtree._base.tracing import is_tracer
from paramtree._exec.flat import AnyFlat
from paramtree._layout.layout import Buffers
from paramtree._tree.inventory import Inventory, Restored

T = TypeVar("T")

_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


class _Traced(NamedTuple):
    """What one trace of `build` has shown."""

    like: PyTree
    shapes: dict[int, jax.ShapeDtypeStruct]  # Of the computed buffers, by position.
    types_show_shardings: bool


class Builder:
    """A function that makes a tree.

    Attributes:
        like: That tree, with abstract shapes for what the function would compute.
    """

    def __init__(self, build: Callable[[], PyTree], *, is_placed: bool) -> None:
        """With `is_placed`, the shardings that `build` would give do not count."""
        _check_takes_no_arguments(build)
        traces: list[_Traced] = []

        def computed_buffers() -> dict[int, Array]:
            """By position. The whole tree cannot leave a `jit`, since it may hold settings."""
            tree = Inventory(build(), "load")
            tree.check_rebuild()
            if not tree.flat.buffers:
                raise ArgumentTypeError("load: build gave no arrays. Let it return the tree.")
            computed = {n: x for n, x in enumerate(tree.flat.buffers) if is_tracer(x)}
            traces.append(_describe(tree, computed))
            return computed

        self._program = jax.jit(computed_buffers)
        with _explain_need_of_values():
            traced = self._program.trace()
        self.like, self._shapes, types_show_shardings = traces[0]
        if not is_placed and not types_show_shardings and jax.device_count() > 1:
            shardings = traced.lower().compile().output_shardings
            shapes = {
                n: self._shapes[n].update(sharding=sharding)
                for n, sharding in shardings.items()
                if sharding.num_devices > 1
            }
            self.like = _with_buffers(Inventory(self.like, "load"), shapes)

    def complete(
        self, flat: AnyFlat, read: Container[str], shardings: Sequence[Sharding | None]
    ) -> AnyFlat:
        """Give values to the abstract buffers of `like` that hold a leaf which is not `read`."""
        layout = flat.layout
        needed = [
            n for n in self._shapes if any(layout.paths[i] not in read for i in layout.groups[n])
        ]
        if not needed:
            return flat

        def compute() -> Buffers:
            computed = self._program()  # XLA drops the work for all buffers that are not returned.
            return tuple(computed[n] for n in needed)

        wanted: list[Any] = [shardings[n] for n in needed]  # `out_shardings` also takes a `None`.
        values = jax.jit(compute, out_shardings=out_shardings(wanted))()
        return flat.with_buffers(_replace(flat.buffers, dict(zip(needed, values, strict=True))))


def _check_takes_no_arguments(build: Callable[[], PyTree]) -> None:
    try:
        inspect.signature(build).bind()
    except TypeError:
        raise ArgumentTypeError(
            f"load: build is a {shorten(type(build).__name__)} that cannot be called without "
            "arguments. Pass build=lambda: Model(...), or pass the tree itself as like=."
        ) from None


@contextmanager
def _explain_need_of_values() -> Iterator[None]:
    try:
        yield
    except (TypeError, IndexError) as error:
        # For a shape that is traced, JAX has no error class of its own.
        if not isinstance(error, _NEEDS_VALUES) and "concrete values" not in str(error):
            raise
        first_line, *_ = str(error).splitlines()
        raise ArgumentTypeError(
            f"load: build is traced, and it needs the value of an array that it computes "
            f"({shorten(first_line, 200)}).\nCompute sizes and tables with "
            "Python or NumPy, or make the tree first and pass it as like=."
        ) from error


def _describe(tree: Inventory, computed: Mapping[int, Array]) -> _Traced:
    shapes = {n: _abstract(x) for n, x in computed.items()}
    # A tracer's type shows a split only over Explicit axes. Only the compiler knows any other.
    arrays = computed.values()
    is_explicit = any(map(on_mesh, arrays)) and not any(map(on_auto_axes, arrays))
    return _Traced(_with_buffers(tree, shapes), shapes, types_show_shardings=is_explicit)


def _abstract(x: Array) -> jax.ShapeDtypeStruct:
    sharding = jax.typeof(x).sharding if on_mesh(x) else None
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)


def _replace(buffers: Buffers, new: Mapping[int, T]) -> tuple[Array | T, ...]:
    return tuple(new.get(n, x) for n, x in enumerate(buffers))


def _with_buffers(tree: Inventory, new: Mapping[int, jax.ShapeDtypeStruct]) -> PyTree:
    return tree.rebuild(tree.flat.rebuild(_replace(tree.flat.buffers, new)), Restored())
