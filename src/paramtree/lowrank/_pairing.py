"""Which factors belong to which leaf, and whether they fit it."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from paramtree._base.arrays import Array, ArrayType, PyTree, Shape, array_argument
from paramtree._base.dtypes import is_complex, is_floating, is_narrow
from paramtree._base.errors import ArgumentTypeError, ScopeError, StructureError
from paramtree._base.messages import Row, listing, shorten, suggest
from paramtree._exec.flat import AnyFlat, bare
from paramtree._layout.layout import CACHE_SIZE, Buffers, Layout
from paramtree._layout.masks import Mask
from paramtree._layout.picks import Getter, getter
from paramtree._model.scope import Scope
from paramtree._tree.flatten import flatten
from paramtree._tree.flax import variable_names

FACTORS = ("a", "b")


class Pairing(NamedTuple):
    mask: Mask  # The tree's leaves that have factors.
    weights: Layout  # Those, each as a buffer of its own.
    pick_a: Getter  # Takes the first factor of each from the factors' leaves.
    pick_b: Getter


def check_not_frozen(what: str, tree: PyTree) -> None:
    parts = jax.tree.leaves(tree, lambda x: not isinstance(x, (dict, list, tuple)))
    if any(isinstance(x, Scope) and x._frozen for x in parts):
        raise ScopeError(
            f"{what}: the tree has a frozen scope, so the factors would get no gradient. Pass it "
            "without .frozen(), and keep the base still with params.freeze(where). To stop both "
            "gradients, call .frozen() on the scope that has the change."
        )


def read_factors(what: str, tree: Layout, factors: PyTree) -> tuple[Pairing, AnyFlat, AnyFlat]:
    """The pairing, and each of the two kinds of factor under the paths of the weights."""
    flat = flatten(factors)
    pairing = _pair(what, tree, flat.layout.unpacked())
    leaves = flat.on_device().leaves() if flat.layout.shared else flat.buffers
    firsts = bare(pairing.weights, pairing.pick_a(leaves))
    seconds = bare(pairing.weights, pairing.pick_b(leaves))
    return pairing, firsts, seconds


@lru_cache(CACHE_SIZE)
def _pair(what: str, tree: Layout, factors: Layout) -> Pairing:
    names = variable_names(tree.paths)
    known = set(names.values())
    rows: list[Row] = []
    for path in factors.paths:
        name, _, last = path.rpartition("/")
        if last not in FACTORS:
            rows.append((path, "is neither an 'a' nor a 'b'"))
        elif name not in known:
            rows.append((path, _has_no_leaf(name, known)))
        elif missing := [x for x in FACTORS if f"{name}/{x}" not in factors.index]:
            rows.append((path, f"has no '{missing[0]}' beside it"))
    if rows or not factors.paths:
        headline = f"{what}: these factors fit no leaf." if rows else f"{what}: no factors."
        remedy = (
            "The leaf <path> takes <path>/a and <path>/b, as pt.lowrank.init makes them. The tree "
            "comes first, and then its factors."
        )
        raise StructureError(listing(headline, rows, remedy))
    mask = bytes(f"{names[path]}/a" in factors.index for path in tree.paths)
    weights = tree.unpacked().subset(mask)
    a, b = (getter([factors.index[f"{names[p]}/{x}"] for p in weights.paths]) for x in FACTORS)
    return Pairing(mask, weights, a, b)


def _has_no_leaf(name: str, known: set[str]) -> Callable[[], str]:
    return lambda: f"the tree has no '{shorten(name)}'{suggest(name, known)}"


def read_scale(what: str, scale: ArrayLike | Sequence[ArrayLike]) -> Array | float:
    """One number, or a vector with one for each member."""
    if type(scale) is float:
        return scale
    array = array_argument(scale)
    is_real = jnp.issubdtype(array.dtype, jnp.floating) or jnp.issubdtype(array.dtype, jnp.integer)
    if not is_real or array.ndim > 1:
        shown = jax.typeof(array) if is_real else repr(scale)
        raise ArgumentTypeError(
            f"{what}: scale is a real number, or a vector with one for each member, not "
            f"{shorten(shown)}. For a scale for each leaf, multiply its factor 'b'."
        )
    if isinstance(array, jax.Array):
        return array
    return jnp.asarray(array, float) if array.ndim else float(array)


def check_weights(what: str, weights: Mapping[str, ArrayType]) -> None:
    rows = [
        (path, f"is {dtype}")
        for path, (_, dtype) in weights.items()
        if not is_floating(dtype) or dtype.itemsize < 2
    ]
    if rows:
        headline = f"{what}: only floats of 16 bits or more can hold a change."
        remedy = "Leave these leaves without factors, or turn quantized weights into floats first."
        raise ArgumentTypeError(listing(headline, rows, remedy))


def check_factors(
    what: str, paths: Sequence[str], weights: Buffers, a: Buffers, b: Buffers, scale: Array | float
) -> None:
    """Raise unless each product of `a` and `b` can be added to its weight."""
    pairs = list(zip(paths, weights, strict=True))
    check_weights(what, {path: ArrayType(w.shape, w.dtype) for path, w in pairs})
    members = np.shape(scale)
    rows = [
        (path, f"is {_show(w)}, with a {_show(x)} and b {_show(y)}")
        for (path, w), x, y in zip(pairs, a, b, strict=True)
        if not (_shapes_fit(w.shape, x.shape, y.shape, members) and _dtypes_fit(w, x, y))
    ]
    if rows:
        remedy = (
            "A leaf (*stack, *rows, *columns) takes the floats a (*stack, *rows, rank) and "
            "b (*stack, rank, *columns). "
        )
        if members:
            remedy += f"With {members[0]} scales, both start with one more axis of that size."
        else:
            remedy += "For factors with a leading axis of members, use jax.vmap."
        headline = f"{what}: these leaves do not fit their factors."
        raise StructureError(listing(headline, rows, remedy))
    narrow = [(path, f"is {w.dtype}") for path, w in pairs if is_narrow(w.dtype)]
    if members and narrow:
        headline = f"{what}: a sum over members is a small step, which these leaves would lose."
        remedy = "Keep them in float32: pt.clone(tree, dtype=jnp.float32). The model may cast them."
        raise ArgumentTypeError(listing(headline, narrow, remedy))


def _show(x: Array) -> str:
    return f"{x.dtype}{list(x.shape)}"


def _dtypes_fit(weight: Array, *factors: Array) -> bool:
    takes_complex = is_complex(weight.dtype)
    return all(is_floating(x.dtype) and is_complex(x.dtype) <= takes_complex for x in factors)


def _shapes_fit(weight: Shape, a: Shape, b: Shape, members: Shape) -> bool:
    n = len(members)
    if a[:n] != members or b[:n] != members:
        return False
    a = a[n:]
    b = b[n:]
    n_stack = len(a) + len(b) - 2 - len(weight)  # Those axes count twice, and so does the rank.
    first_column = len(a) - 1
    if not 0 <= n_stack < first_column < len(weight):
        return False
    rank = a[-1]
    expected_b = (*weight[:n_stack], rank, *weight[first_column:])
    return a[:-1] == weight[:first_column] and b == expected_b
