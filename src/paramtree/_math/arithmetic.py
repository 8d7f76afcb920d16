"""Trees as vectors: `combine`, `dot` and `norm`."""

from collections.abc import Iterable, Iterator, Sequence, ValuesView
from functools import lru_cache
from typing import Any, TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from paramtree._base.arrays import ARRAYS, Array, PyTree, cast, shape_of
from paramtree._base.axes import split_like, unsplit
from paramtree._base.dtypes import is_complex, is_float0, is_floating, is_key, widen, widest
from paramtree._base.errors import ArgumentError, ArgumentTypeError
from paramtree._base.messages import count, listing, shorten
from paramtree._base.norms import coalesce, norms, sum_all
from paramtree._base.paths import check_depth, segments
from paramtree._exec.job import Flat, Job, copy_buffers
from paramtree._exec.overflow import check_overflow, needs_check
from paramtree._exec.program import Columns, present
from paramtree._exec.regroup import regroup
from paramtree._layout.layout import CACHE_SIZE, Buffers, Cover, Layout, Mask, Picks, both
from paramtree._layout.pairing import (
    LEAVE_OUT,
    TypesByPath,
    check_batch_ndim,
    check_leading,
    check_pair,
    types_by_path,
)
from paramtree._layout.selectors import Where, require_floats, resolve
from paramtree._tree.flatten import flatten

T = TypeVar("T")


# The selected floating leaves of a tree, and their partners in other trees.


def _flatten_term(tree: T) -> Flat[T]:
    """Flatten `tree`. No device holds `float0`, so bools stand in for such leaves during a job."""
    flat = flatten(tree)
    if flat.shardings and all(flat.shardings):  # An earlier job has found them all on devices.
        return flat
    if all(issubclass(kind, jax.Array) for kind in set(map(type, flat.buffers))):
        return flat
    voids = Picks([i for i, x in enumerate(flat.buffers) if is_float0(x)], len(flat.buffers))
    originals = voids.pick(flat.buffers)

    def rebuild(buffers: Iterable[Array], like: object = None) -> T:
        return flat.rebuild(voids.put(tuple(buffers), originals))

    return Flat(flat.layout, voids.put(flat.buffers, [np.False_] * len(originals)), rebuild)


def _select(layout: Layout, where: "Where | None", what: str) -> Mask | None:
    return None if where is None else resolve(layout, where, what)


class Terms:
    """What a job takes of some trees. Its body learns the dtypes, and so which leaves count.

    Args:
        what: The public function, for errors.
        names: What errors call each tree.
        layouts: Theirs.
        mask: The selection in the first tree. Without one, no other may have more floating leaves.

    Attributes:
        first: The layout of the buffers that are taken of the first tree.
        covers: What the job takes of each tree.
    """

    def __init__(
        self, what: str, names: Sequence[str], layouts: Sequence[Layout], mask: Mask | None
    ) -> None:
        self._what, self._names, self._layouts, self._is_all = what, names, layouts, mask is None
        first = layouts[0]
        chosen = first.subset(first.everything if mask is None else mask)
        # With nothing selected, the body raises. It needs all leaves to tell why.
        masks = [
            tree.paths_in(chosen) if mask and 1 in mask else tree.everything for tree in layouts
        ]
        self.covers = list(map(Cover, layouts, masks, names))
        self.first = self.covers[0].layout
        self._mask = self.first.paths_in(chosen)

    def layout(self, columns: Columns, batch_ndim: int = 0) -> Layout:
        """That of the leaves that count. Raises unless each has a partner in every tree."""
        mask = require_floats(self.first, self.first.describe(columns[0]), self._mask, self._what)
        ours = types_by_path(self.first, columns[0], mask)
        for n in range(1, len(columns)):
            theirs = types_by_path(self.covers[n].layout, columns[n])
            theirs = {p: d for p, d in theirs.items() if p in ours or is_floating(d[1])}
            if not self._is_all:  # The other paths are there to be suggested.
                theirs = dict.fromkeys(self._layouts[n].paths, ((), None)) | theirs
            check_pair(
                self._what,
                (self._names[0], ours),
                (self._names[n], theirs),
                "To take only some leaves of the first tree, pass where=. The others may then "
                "have more.",
                unfit_remedy=LEAVE_OUT,
                allow_extra=not self._is_all,
            )
        check_leading(self._what, {path: shape for path, (shape, _) in ours.items()}, batch_ndim)
        work = self.first.subset(both(mask, present(self.first, columns[0])))
        # A stack that was packed has its leading axes inside the buffers.
        inside = (
            len(ours[work.paths[i]][0]) - len(shape) < batch_ndim
            for i, shape in work.packed_shapes.items()
        )
        return work.unpacked() if any(inside) else work

    def selected(self, buffers: Buffers) -> TypesByPath:
        """The selected leaves of the first tree, of any dtype."""
        return types_by_path(self.first, buffers, self._mask)

    def aligned(self, layout: Layout, columns: Columns) -> Columns:
        """The buffers of `layout`, from each tree."""
        pairs = zip(self.covers, columns, strict=True)
        return [regroup(layout, (cover.layout, buffers)) for cover, buffers in pairs]


# `combine`: weighted sums of trees.


def combine(
    trees: Iterable[T],
    weights: Sequence[ArrayLike] | ArrayLike | None = None,
    *,
    where: "Where | None" = None,
) -> T:
    """`weights[0] * trees[0] + weights[1] * trees[1] + ...`, summed in float32 or wider.

    Args:
        trees: A list of pytrees of any types, paired by path.
        weights: A number for each tree, in a list or an array. They may be traced, and are not
            normalized. By default the result is the mean. A Python 0 skips its tree, NaN included.
        where: The leaves to combine. The rest, and all that are not floating, come from the first
            tree and need no partner.

    Returns:
        A tree with the type, dtypes, tags and devices of the first.

    Raises:
        ArgumentTypeError: For a selected integer leaf of 8 bits or fewer, as quantized weights are.

    Examples:
        >>> float(pt.combine([{"w": 1.0}, {"w": 4.0}], [2, -0.25])["w"])
        1.0
    """
    if not isinstance(trees, (list, tuple, Sequence, Iterator, ValuesView)):
        raise ArgumentTypeError(
            f"combine takes a list of trees, not a {type(trees).__name__}. "
            "Write pt.combine([a, b], [0.5, 0.5])."
        )
    flats = list(map(_flatten_term, trees))
    if not flats:
        raise ArgumentError("combine needs at least one tree.")
    layouts = tuple([flat.layout for flat in flats])
    job = _combine_job(layouts, _select(layouts[0], where, "combine"))
    first, scalars = flats[0], _scalars(weights, len(flats))
    if any(needs_check(other, first) for other in flats[1:]):
        buffers = first.on_device().buffers
        wide = Flat[Any](first.layout, copy_buffers(buffers, [widen(x.dtype) for x in buffers]))
        sums = Flat[Any](first.layout, job([wide, *flats[1:]], scalars)[0])
        check_overflow("combine", sums, first)
    new: T = job(flats, scalars)[0]
    return new


def _scalars(weights: Any, n: int) -> tuple[Any, ...]:
    """`n` scalars with `None` for a 0, or one JAX array of all. Other reals share a program."""
    if weights is None:
        return (1 / n,) * n
    is_vector = isinstance(weights, ARRAYS) and weights.ndim == 1
    if not is_vector and not isinstance(weights, (list, tuple, Sequence)):
        shown = jax.typeof(weights) if isinstance(weights, ARRAYS) else repr(weights)
        raise ArgumentTypeError(
            f"combine: weights are a list with one number for each tree, not {shorten(shown)}. "
            "For several sets of weights, use jax.vmap."
        )
    if len(weights) != n:
        raise ArgumentError(
            f"combine: {count(len(weights), 'weight')} for {count(n, 'tree')}. Give one for each."
        )
    if isinstance(weights, jax.Array) and not is_key(weights.dtype):
        return (weights,)
    return tuple([w or None if type(w) is float else _number(w) for w in weights])


def _number(weight: Any) -> Any:
    if isinstance(weight, jax.Array):
        if not weight.ndim and not is_key(weight.dtype):
            return weight
    elif isinstance(weight, (int, float, complex, *ARRAYS)) and not np.ndim(weight):
        return (complex(weight) if np.iscomplexobj(weight) else complex(weight).real) or None
    raise ArgumentTypeError(f"combine: a weight is one number, not {shorten(repr(weight))}.")


@lru_cache(CACHE_SIZE)
def _combine_job(layouts: tuple[Layout, ...], mask: Mask | None) -> Job:
    terms = Terms("combine", [f"tree {n}" for n in range(len(layouts))], layouts, mask)

    def body(written: Columns, read: Columns, weights: PyTree, _: None) -> tuple[Columns, None]:
        _check_not_quantized(terms.selected(written[0]))
        layout = terms.layout(columns := [*written, *read])
        first, *others = terms.aligned(layout, columns)
        real = [layout.buffer_names[i] for i, x in enumerate(first) if not is_complex(x.dtype)]
        if real and any(map(jnp.iscomplexobj, jax.tree.leaves(weights))):
            raise ArgumentTypeError(
                f"combine: a weight is complex, and '{shorten(real[0])}' is real. Leave it out "
                "with where=, or cast the trees with pt.clone(tree, dtype=jnp.complex64)."
            )
        rows = zip(first, *(map(split_like, other, first) for other in others), strict=True)
        sums = [_sum_of_products(row, weights) for row in rows]
        return [regroup(terms.first, (layout, sums), (terms.first, written[0]))], None

    return Job("combine", body, terms.covers[:1], terms.covers[1:])


def _check_not_quantized(leaves: TypesByPath) -> None:
    rows = [
        (path, f"is {dtype}")
        for path, (_, dtype) in leaves.items()
        if jnp.issubdtype(dtype, jnp.integer) and dtype.itemsize == 1
    ]
    if rows:
        headline = (
            "combine: these leaves may be quantized weights. They would come from the first tree, "
            "beside combined scales."
        )
        remedy = (
            "Combine the weights as floats, and quantize the result. To keep the first tree's "
            "values, leave them out with where=~pt.match([...])."
        )
        raise ArgumentTypeError(listing(headline, rows, remedy))


@jax.jit  # Traced once for each shape, and not for each buffer.
def _sum_of_products(arrays: Sequence[Array], weights: Sequence[Any]) -> Any:
    dtype = widest(widen(x.dtype) for x in arrays)
    pairs = zip(arrays, unsplit(weights[0], 1) if shape_of(weights[0]) else weights, strict=True)
    products = [x.astype(dtype) * w.astype(dtype) for x, w in pairs if w is not None]
    first, *rest = products or [jnp.where(True, 0, arrays[0])]  # Zeros, on the same devices.
    return cast(sum(rest, first), arrays[0].dtype)


# `dot` and `norm`: numbers from whole trees.


def dot(a: PyTree, b: PyTree, *, where: "Where | None" = None, batch_ndim: int = 0) -> jax.Array:
    """The sum of `conj(a) * b` over all elements of the floating leaves.

    Args:
        a: Any pytree.
        b: A tree of any type with the same floating leaves.
        where: The leaves of `a` to take. The rest need no partner, and `b` may have more.
        batch_ndim: How many leading axes to keep, as for a stacked population. Both trees have
            them.

    Returns:
        An array with those axes, in float32 or wider.

    Examples:
        >>> float(pt.dot({"w": jnp.ones(2), "b": 2.0}, pt.Params({"w": jnp.ones(2), "b": 3.0})))
        8.0
    """
    check_batch_ndim(batch_ndim, "dot")
    first, second = _flatten_term(a), _flatten_term(b)
    job = _dot_job((first.layout, second.layout), _select(first.layout, where, "dot"))
    result: jax.Array = job((first, second), (), batch_ndim)[0][""]
    return result


@lru_cache(CACHE_SIZE)
def _dot_job(layouts: tuple[Layout, Layout], mask: Mask | None) -> Job:
    terms = Terms("dot", "ab", layouts, mask)

    def body(_: Columns, read: Columns, extra: Any, batch_ndim: int) -> tuple[Columns, Any]:
        a, b = terms.aligned(terms.layout(read, batch_ndim), read)
        if not a:
            return [], {}
        dtype = widest(widen(x.dtype) for x in (*a, *b))
        pairs = zip(*coalesce(batch_ndim, a, b), strict=True)
        products = [jnp.conj(x.astype(dtype)) * split_like(y, x).astype(dtype) for x, y in pairs]
        return [], {"": sum_all(batch_ndim, products)}

    return Job("dot", body, [], terms.covers, merge=jnp.add)


@overload
def norm(
    tree: PyTree, *, where: "Where | None" = None, depth: None = None, batch_ndim: int = 0
) -> jax.Array: ...


@overload
def norm(
    tree: PyTree, *, where: "Where | None" = None, depth: int, batch_ndim: int = 0
) -> dict[str, jax.Array]: ...


def norm(
    tree: PyTree, *, where: "Where | None" = None, depth: int | None = None, batch_ndim: int = 0
) -> jax.Array | dict[str, jax.Array]:
    """The Euclidean norm of all elements of the floating leaves.

    It is accurate wherever they and the result are normal floats, also where their squares are
    not. Its gradient at zero is zero.

    Args:
        tree: Any pytree.
        where: The leaves to take.
        depth: Give a norm for each scope this many levels down, and for each shallower leaf.
        batch_ndim: How many leading axes to keep, as for a stacked population.

    Returns:
        An array with those axes, in float32 or wider. With `depth`, a dict of them by path.

    Examples:
        >>> tree = {"fc": {"w": 3.0, "b": 4.0}, "head": {"w": 12.0}}
        >>> float(pt.norm(tree)), float(pt.norm(tree, depth=1)["fc"])
        (13.0, 5.0)
    """
    check_batch_ndim(batch_ndim, "norm")
    check_depth(depth, "norm")
    flat = _flatten_term(tree)
    job = _norm_job(flat.layout, _select(flat.layout, where, "norm"), depth or 0)
    by_scope: dict[str, jax.Array] = job((flat,), (), batch_ndim)[0]
    return by_scope if depth else by_scope[""]


@lru_cache(CACHE_SIZE)
def _norm_job(whole: Layout, mask: Mask | None, depth: int) -> Job:
    terms = Terms("norm", [""], [whole], mask)

    def body(_: Columns, read: Columns, extra: Any, batch_ndim: int) -> tuple[Columns, Any]:
        layout = terms.layout(read, batch_ndim)
        scopes = ["/".join(segments(path)[:depth]) for path in layout.paths]
        layout, by_scope = layout.cut_by(scopes), dict[str, list[jax.Array]]()
        for group, x in zip(layout.groups, terms.aligned(layout, read)[0], strict=True):
            by_scope.setdefault(scopes[group[0]], []).append(x)
        found = norms(batch_ndim, list(by_scope.values())) if by_scope else []
        return [], dict(zip(by_scope, found, strict=True))

    return Job("norm", body, [], terms.covers, merge=_norm_of_norms)


@jax.jit
def _norm_of_norms(a: jax.Array, b: jax.Array) -> Any:
    return norms(a.ndim, [[a, b]])[0]
