"""Pairing two trees by path, with one error for everything that differs."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import jax.numpy as jnp

from paramtree._base.arrays import NO_ARRAY, Array, ArrayType, Shape
from paramtree._base.dtypes import castable
from paramtree._base.errors import ArgumentError, StructureError
from paramtree._base.messages import Row, count, listing, suggest
from paramtree._layout.layout import Layout
from paramtree._layout.masks import Mask

TypesByPath = dict[str, ArrayType]
Fits = Callable[[ArrayType, ArrayType], bool]

_CAST = (
    "Real floats pair with each other, and other dtypes only with their own kind. Convert one "
    "side with .astype."
)
LEAVE_OUT = "To keep a leaf of another shape as it is, leave it out with where=~pt.match(path)."


def types_by_path(
    layout: Layout, buffers: Sequence[Array], mask: Mask | None = None
) -> TypesByPath:
    """The shape and dtype at each path of `mask`."""
    rows = zip(layout.paths, layout.describe(buffers), mask or layout.everything, strict=True)
    return {path: description for path, description, chosen in rows if chosen}


def types_within(whole: Layout, layout: Layout, buffers: Sequence[Array]) -> TypesByPath:
    """`types_by_path` for part of a tree, with the other paths of the `whole` for suggestions."""
    return dict.fromkeys(whole.paths, NO_ARRAY) | types_by_path(layout, buffers)


def same_shape(ours: ArrayType, theirs: ArrayType) -> bool:
    return ours.shape == theirs.shape


def takes_values(ours: ArrayType, theirs: ArrayType) -> bool:
    """Whether their array may be cast and written where ours is."""
    our_shape, our_dtype = ours
    their_shape, their_dtype = theirs
    return our_shape == their_shape and castable(their_dtype, our_dtype)


def takes_any_integers(ours: ArrayType, theirs: ArrayType) -> bool:
    """`takes_values`, but integers of all widths pair, as stored counts must."""
    our_shape, our_dtype = ours
    their_shape, their_dtype = theirs
    if jnp.issubdtype(our_dtype, jnp.integer) and jnp.issubdtype(their_dtype, jnp.integer):
        return our_shape == their_shape
    return takes_values(ours, theirs)


def check_pair(
    what: str,
    ours: tuple[str, TypesByPath],
    theirs: tuple[str, TypesByPath],
    remedy: str,
    *,
    unfit_remedy: str = "",
    fits: Fits = takes_values,
    allow_missing: bool = False,
    allow_extra: bool = False,
) -> None:
    """Raise unless each of our paths has a partner among theirs that `fits`, and the reverse.

    `unfit_remedy` is the advice for partners of another shape, where `remedy` would not help them.
    """
    our_name, our_types = ours
    their_name, their_types = theirs
    rows: list[Row] = []
    advice = []
    for path, our_type in our_types.items():
        if path not in their_types or fits(our_type, their_types[path]):
            continue
        our_shape, our_dtype = our_type
        their_shape, their_dtype = their_types[path]
        if our_shape != their_shape:
            rows.append((path, f"{our_name} {our_shape}, {their_name} {their_shape}"))
            advice += [transpose_hint(our_shape, their_shape), unfit_remedy or remedy]
        else:
            rows.append((path, f"{our_name} {our_dtype}, {their_name} {their_dtype}"))
            advice.append(_CAST)

    missing = [path for path in our_types if path not in their_types]
    extra = [path for path in their_types if path not in our_types]
    unpaired: list[Row] = []
    if not allow_missing:
        unpaired += [(path, partial(_absent, path, their_name, extra)) for path in missing]
    if not allow_extra:
        unpaired += [(path, partial(_absent, path, our_name, missing)) for path in extra]
    if unpaired:
        rows += unpaired
        advice.append(remedy)
    if rows:
        headline = f"{what}: {our_name} and {their_name} differ at {count(len(rows), 'path')}."
        each_once = [text for text in dict.fromkeys(advice) if text]
        raise StructureError(listing(headline, rows, "\n".join(each_once)))


def check_batch_ndim(batch_ndim: object, what: str) -> None:
    if not isinstance(batch_ndim, int) or batch_ndim < 0:
        raise ArgumentError(f"{what}: batch_ndim must be an int of 0 or more, not {batch_ndim!r}.")


def check_leading(what: str, shapes: Mapping[str, Shape], batch_ndim: int) -> None:
    """Raise unless all `shapes` start with the same `batch_ndim` axes."""
    first = next(iter(shapes.values()))
    rows = [
        (path, f"has shape {shape}")
        for path, shape in shapes.items()
        if len(shape) < batch_ndim or shape[:batch_ndim] != first[:batch_ndim]
    ]
    if rows:
        headline = f"{what}: with batch_ndim={batch_ndim}, all leaves need the same leading axes."
        raise StructureError(listing(headline, rows, f"The first leaf has shape {first}."))


def transpose_hint(a: Shape, b: Shape) -> str:
    """The remedy for shapes that differ only in the order of their axes, or else no text."""
    if a == b or sorted(a) != sorted(b):
        return ""
    if len(a) == 2:
        return (
            "The shape is reversed, as PyTorch's (out, in) is to our (in, out). Transpose such "
            "leaves: pt.map(jnp.transpose, tree, where=...)."
        )
    return (
        "The axes are reversed or in another order. PyTorch's kernels of (out, in, *window) become "
        "ours with jnp.moveaxis(w, (0, 1), (-1, -2)), and for conv_transpose with (-2, -1)."
    )


def _absent(path: str, side: str, unpaired: list[str]) -> str:
    return f"not in {side}{suggest(path, unpaired)}"
