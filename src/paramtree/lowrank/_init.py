"""`init`: the first factors for some leaves of a tree."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding

from paramtree import initializers
from paramtree._base.arrays import Array, PyTree, Shape, typed_key
from paramtree._base.devices import put
from paramtree._base.errors import ArgumentError, ArgumentTypeError
from paramtree._base.messages import Row, listing, shorten
from paramtree._base.shardings import on_real_devices, replicated
from paramtree._base.tracing import is_concrete, is_tracer, tracing
from paramtree._layout.layout import Layout
from paramtree._layout.masks import positions_of
from paramtree._layout.selectors import (
    Where,
    first_match_numbers,
    require_some,
    resolve,
    rule_table,
)
from paramtree._layout.tags import TRAINABLE, Tags
from paramtree._model.materialize import Stacked, draw_all
from paramtree._tree.flatten import flatten
from paramtree._tree.flax import variable_names
from paramtree._tree.params import Params, assemble
from paramtree._tree.spec import Initializer, Spec
from paramtree.lowrank._pairing import check_weights

_WHAT = "lowrank.init"
_ZEROS = initializers.zeros()
_TAGS = Tags([TRAINABLE])
# The keys of a table are selectors. With `Where` here, a type checker would refuse a dict of globs.
IntOrTable: TypeAlias = int | Mapping[Any, int]


def init(
    key: jax.Array,
    tree: PyTree,
    rank: IntOrTable,
    *,
    where: Where,
    batch_ndim: IntOrTable = 0,
    split: IntOrTable | None = None,
) -> Params:
    """Two thin factors for each selected leaf. Their product is zero, so nothing changes yet.

    A leaf of shape `(*stack, *rows, *columns)` gets `a` of shape `(*stack, *rows, rank)`, with the
    variance of `lecun_normal`, and zeros `b` of shape `(*stack, rank, *columns)`.

    Args:
        key: One random key. Each factor folds its path into it.
        tree: Any pytree. Only its shapes and devices count, so it may be abstract.
        rank: An int, or a rule table such as `{"attn": 16, "**": 4}`.
        where: The leaves that get factors.
        batch_ndim: How many leading axes are those of stacked layers. An int or a rule table.
        split: For leaves with more than two other axes, how many of those are rows. An int, if
            these leaves have one shape, or a rule table.

    Returns:
        Float32 `Params` with `<path>/a` and `<path>/b`, whole on each of their leaf's devices. A
            path drops the closing `/value` of an NNX variable.

    Examples:
        >>> tree = {"fc": {"w": jnp.ones((64, 32)), "b": jnp.ones(32)}}
        >>> factors = pt.lowrank.init(jax.random.key(0), tree, 4, where="**/w")
        >>> {path: x.shape for path, x in factors.items()}
        {'fc/w/a': (64, 4), 'fc/w/b': (4, 32)}
    """
    key = typed_key(key, _WHAT)
    flat = flatten(tree)
    layout = flat.layout
    mask = resolve(layout, where, _WHAT)
    require_some(layout, mask, _WHAT)
    check_weights(_WHAT, flat.types_by_path(mask))
    types = flat.describe()
    ranks = _for_each_leaf(layout, "rank", rank, least=1)
    n_stacks = _for_each_leaf(layout, "batch_ndim", batch_ndim, least=0)
    splits = [None] * len(types) if split is None else _for_each_leaf(layout, "split", split, 1)

    selected = positions_of(mask)
    leaves = [
        _Leaf(layout.paths[i], types[i].shape, ranks[i] or 0, n_stacks[i] or 0, splits[i])
        for i in selected
    ]
    if not isinstance(split, Mapping):
        leaves = _with_one_split(leaves)
    _check_axes(leaves)
    buffers = [flat.buffers[layout.places[i].buffer] for i in selected]
    return _draw(key, variable_names(layout.paths), leaves, _homes(buffers))


class _Leaf(NamedTuple):
    path: str
    shape: Shape
    rank: int  # 0 if no rule gives one.
    n_stack: int
    split: int | None

    @property
    def matrix(self) -> Shape:
        """The axes of the rows and the columns."""
        return self.shape[self.n_stack :]

    def specs(self) -> dict[str, Spec]:
        n_rows = self.split or 1
        stack = self.shape[: self.n_stack]
        random = _lecun_normal(n_rows)
        if stack:
            random = Stacked(random, len(stack))
        return {
            "a": Spec((*stack, *self.matrix[:n_rows], self.rank), init=random),
            "b": Spec((*stack, self.rank, *self.matrix[n_rows:]), init=_ZEROS),
        }


@cache
def _lecun_normal(n_rows: int) -> Initializer:
    return initializers.lecun_normal(in_axis=tuple(range(n_rows)), out_axis=-1)


def _for_each_leaf(layout: Layout, name: str, given: IntOrTable, least: int) -> list[int | None]:
    """The argument `name` for each path, or `None` where its table has no rule."""
    wheres, values = rule_table(given, _WHAT) if isinstance(given, Mapping) else ((), (given,))
    for value in values:
        if not isinstance(value, (int, np.integer)) or isinstance(value, bool) or value < least:
            raise ArgumentTypeError(
                f"{_WHAT}: {name} is an int of {least} or more, or a dict from selector to such "
                f"ints, not {shorten(repr(value))}."
            )
    choices = [*map(int, values), None]
    return [choices[n] for n in first_match_numbers(layout, wheres, f"{_WHAT}: {name}")]


def _with_one_split(leaves: Sequence[_Leaf]) -> list[_Leaf]:
    """One int is for the leaves with more than two axes, and is unlikely to suit two shapes."""
    wide = [leaf for leaf in leaves if len(leaf.matrix) > 2 and leaf.split]
    if len({leaf.matrix for leaf in wide}) > 1:
        headline = f"{_WHAT}: these leaves differ in shape, so one split may not suit them all."
        remedy = "Pass a rule table. For Flax's attention that is split={'**/out': 2, '**': 1}."
        raise ArgumentError(listing(headline, [(x.path, str(x.shape)) for x in wide], remedy))
    return [x._replace(split=None) if wide and len(x.matrix) == 2 else x for x in leaves]


def _check_axes(leaves: Sequence[_Leaf]) -> None:
    def check(headline: str, unfit: Sequence[_Leaf], remedy: str) -> None:
        rows: list[Row] = [(leaf.path, str(leaf.shape)) for leaf in unfit]
        if rows:
            raise ArgumentError(listing(f"{_WHAT}: {headline}", rows, remedy))

    check(
        "no rule of rank= matches these leaves.",
        [x for x in leaves if not x.rank],
        "End the table with '**', or leave them out of where=.",
    )
    check(
        "these leaves are no matrices, beside the batch_ndim axes of a stack.",
        [x for x in leaves if len(x.matrix) < 2],
        "Select the weights alone, as in where='**/kernel'.",
    )
    check(
        "these leaves have more than two axes, and nothing says which are rows.",
        [x for x in leaves if len(x.matrix) > 2 and x.split is None],
        "For stacked layers pass batch_ndim=1. For other axes, split= is the number that go to "
        "the factor 'a'. For Flax's attention that is split={'**/out': 2, '**': 1}.",
    )
    check(
        "split= leaves these leaves no columns.",
        [x for x in leaves if (x.split or 1) >= len(x.matrix)],
        "It counts the axes of the rows, after those of batch_ndim, and one has to be left.",
    )


def _homes(buffers: Sequence[Array]) -> list[Sharding | None]:
    """For each buffer, where a whole copy on its devices is, or `None` if it may go anywhere."""

    def home(x: Array) -> Sharding | None:
        if is_tracer(x) or (is_concrete(x) and not x.committed):
            return None
        sharding = getattr(x, "sharding", None)
        return sharding and replicated(sharding)

    return [None] * len(buffers) if tracing() else on_real_devices(list(map(home, buffers)))


def _draw(
    key: Array, names: Mapping[str, str], leaves: Sequence[_Leaf], homes: Sequence[Sharding | None]
) -> Params:
    specs = {}
    places = []
    for leaf, home in zip(leaves, homes, strict=True):
        for factor, spec in leaf.specs().items():
            specs[f"{names[leaf.path]}/{factor}"] = spec
            places.append(home)
    meshes = [place if isinstance(place, NamedSharding) else None for place in places]
    arrays = draw_all(key, list(specs), list(specs.values()), meshes)
    rows = zip(specs, arrays, places, strict=True)
    placed = [(path, _TAGS, put(x, place) if place else x) for path, x, place in rows]
    return assemble(placed, _WHAT)
