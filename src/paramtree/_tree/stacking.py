"""A leading axis over trees or over numbered layers, and back."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeVar

from paramtree._base.arrays import ArrayType, PyTree, Shape
from paramtree._base.axes import rows_of, stack_rows
from paramtree._base.errors import ArgumentError, PathError, StructureError
from paramtree._base.messages import listing, shorten, some
from paramtree._base.paths import check_path, join, no_scope
from paramtree._exec.flat import AnyFlat, Types
from paramtree._exec.guards import on_device
from paramtree._exec.overflow import check_overflow
from paramtree._exec.regroup import regroup
from paramtree._layout.layout import CACHE_SIZE, Buffers, Layout
from paramtree._layout.leading import check_outside_buffers
from paramtree._layout.pairing import check_pair, same_shape
from paramtree._layout.picks import Getter, getter
from paramtree._layout.tags import PARTLY_FROZEN, TRAINABLE, Tags
from paramtree._tree.flatten import flatten
from paramtree._tree.params import Arrangement, Params, arrange, as_params
from paramtree._tree.sameness import check_same_settings

T = TypeVar("T")
_Layer = dict[str, int]  # For each path within a layer, the position of its leaf in the tree.


def stack_layers(params: Mapping[str, PyTree], scope: str) -> Params:
    """`params` with the layers `scope/0`, `scope/1`, ... as one stack, as `s.stack` reads it.

    Args:
        params: Any other leaves stay as they are.
        scope: Its children are numbered from 0, and agree in paths, shapes, dtypes and tags.
            The stack gets the devices of the first. Where only some layers are frozen, it gets
            the tag `partly_frozen`: a model runs on it, and an optimizer refuses to train it.

    Examples:
        >>> p = pt.Params({f"h/{i}/w": jnp.full(3, i) for i in range(12)})
        >>> pt.stack_layers(p, "h")["h/w"][:, 0].tolist()
        [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11]
    """
    params = as_params(params, "stack_layers")
    layout = params._layout
    span = layout.under(check_path(scope))
    if not span:
        raise PathError(f"stack_layers: {no_scope(scope, layout.paths)}")
    inside = _arrays_in(params, span)
    plan = _plan_stack(layout, params._flat.types(), scope, span)
    stacks = [stack_rows(pick(inside)) for pick in plan.rows]
    return plan.result.fill(_outside(params._buffers, span) + stacks)


class _StackPlan(NamedTuple):
    rows: list[Getter]  # For each stack, what picks its rows from the leaves of the scope.
    result: Arrangement  # Of the leaves outside the scope, and then the stacks.


@lru_cache(CACHE_SIZE)
def _plan_stack(layout: Layout, types: Types, scope: str, span: range) -> _StackPlan:
    layers = _find_layers(layout, scope, span)
    first, *others = layers
    for n, other in enumerate(others, 1):
        _check_alike(layout, types.each, scope, first, other, n)
    paths = _outside(layout.paths, span)
    tags = _outside(layout.tags, span)
    rows = []
    for name in first:
        positions = [layer[name] for layer in layers]
        rows.append(getter([i - span.start for i in positions]))
        paths.append(join(scope, name))
        tags.append(_stack_tags({layout.tags[i] for i in positions}))
    return _StackPlan(rows, arrange(paths, tags, "stack_layers"))


def _stack_tags(found: set[Tags]) -> Tags:
    """The layers' tags can differ only in `trainable`."""
    if len(found) == 1:
        return found.pop()
    return Tags([PARTLY_FROZEN]).union(*found)


def _find_layers(layout: Layout, scope: str, span: range) -> list[_Layer]:
    """The children of `scope`, by their numbers. Raises unless those are 0, 1, 2, ..."""
    children: dict[str, _Layer] = {}
    for i in span:
        child, _, name = layout.paths[i][len(scope) + 1 :].partition("/")
        children.setdefault(child, {})[name] = i
    if others := [name for name in children if not name.isascii() or not name.isdigit()]:
        raise StructureError(
            f"stack_layers: the children of '{shorten(scope)}' must be numbers, and these are not: "
            f"{some(others)}.\nMove them out of it, or turn a name like 'layer_0' into 'layer/0', "
            "with p.rename."
        )
    wanted = list(map(str, range(len(children))))
    if missing := [name for name in wanted if name not in children]:
        extra = sorted(children.keys() - set(wanted))
        raise StructureError(
            f"stack_layers: '{shorten(scope)}' lacks layer {some(missing)}, and has {some(extra)}."
            "\nNumber the layers 0, 1, 2, ... without a gap, with p.rename."
        )
    return [children[name] for name in wanted]


def _check_alike(
    layout: Layout, types: Sequence[ArrayType], scope: str, first: _Layer, other: _Layer, n: int
) -> None:
    """Raise unless layer `n`, which is `other`, can stand in one stack with layer 0."""
    check_pair(
        "stack_layers",
        ("layer 0", {join(scope, name): types[i] for name, i in first.items()}),
        (f"layer {n}", {join(scope, name): types[i] for name, i in other.items()}),
        "A stack needs equal layers. Move the odd one out with p.rename.",
        fits=same_shape,
    )

    def traits(i: int) -> str:
        return f"{types[i].dtype} {sorted(layout.tags[i] - {TRAINABLE})}"

    rows = []
    for name, i in first.items():
        ours = traits(i)
        theirs = traits(other[name])
        if ours != theirs:
            rows.append((join(scope, name), f"layer 0 {ours}, layer {n} {theirs}"))
    if rows:
        headline = "stack_layers: a stack has one dtype and one set of tags, but its layers differ."
        remedy = (
            "Make them equal with pt.clone(p, dtype=), p.tag or p.untag, or move the odd layer "
            "out with p.rename."
        )
        raise StructureError(listing(headline, rows, remedy))


def unstack_layers(params: Mapping[str, PyTree], scope: str) -> Params:
    """`params` with the stack at `scope` as `scope/0`, `scope/1`, ...: `stack_layers` undone."""
    params = as_params(params, "unstack_layers")
    layout = params._layout
    span = layout.under(check_path(scope))
    if scope in params:  # Each layer was a single leaf.
        span = range(layout.index[scope], layout.index[scope] + 1)
    if not span:
        raise PathError(f"unstack_layers: {no_scope(scope, layout.paths)}")
    stacks = _arrays_in(params, span)
    result = _plan_unstack(layout, params._flat.types(), scope, span)
    leaves = _outside(params._buffers, span)
    for x in stacks:
        leaves += rows_of(x)
    return result.fill(leaves)


@lru_cache(CACHE_SIZE)
def _plan_unstack(layout: Layout, types: Types, scope: str, span: range) -> Arrangement:
    """The arrangement of the leaves outside `scope`, and then of the rows of each stack."""
    shapes = {layout.paths[i]: types.each[i].shape for i in span}
    what = f"unstack_layers of '{shorten(scope)}'"
    _check_first_axis(what, shapes, "Name the scope that s.stack made.", least=1)
    paths = _outside(layout.paths, span)
    tags = _outside(layout.tags, span)
    for i in span:
        n_layers, *_ = types.each[i].shape
        name = layout.paths[i].removeprefix(scope)
        paths += [f"{scope}/{n}{name}" for n in range(n_layers)]
        tags += [layout.tags[i]] * n_layers
    return arrange(paths, tags, "unstack_layers")


def _check_first_axis(what: str, shapes: Mapping[str, Shape], remedy: str, *, least: int) -> None:
    """Raise unless all `shapes` start with the same axis, whose size is `least` or more."""
    first = next(iter(shapes.values()))
    rows = []
    for path, shape in shapes.items():
        is_long_enough = len(shape) > 0 and shape[0] >= least
        if not is_long_enough or shape[:1] != first[:1]:
            rows.append((path, f"has shape {shape}"))
    if rows:
        headline = f"{what}: leaves need the leading axis of the first, whose shape is {first}."
        raise StructureError(listing(headline, rows, remedy))


def _arrays_in(params: Params, span: range) -> Buffers:
    part = slice(span.start, span.stop)
    return on_device(params._layout.paths[part], params._buffers[part])


def _outside(items: Sequence[T], span: range) -> list[T]:
    return [*items[: span.start], *items[span.stop :]]


def stack(trees: Iterable[T]) -> T:
    """One tree like the first, whose leaves have a leading axis over `trees`.

    Numbers, strings and functions that are no arrays are kept once, so they raise if they differ.
    Two functions are the same if their code is, and all that they are bound to or close over.
    """
    members = list(trees)
    flats = [flatten(tree).on_device() for tree in members]
    if not flats:
        raise ArgumentError("stack needs at least one tree.")
    first = flats[0]
    columns = [_buffers_like(first, flat, n) for n, flat in enumerate(flats)]
    named = {f"tree {n}": tree for n, tree in enumerate(members)}
    check_same_settings("stack", named, first.layout.index)
    return first.rebuild([stack_rows(rows) for rows in zip(*columns, strict=True)])


def _buffers_like(first: AnyFlat, flat: AnyFlat, n: int) -> Buffers:
    """The arrays of tree `n`, which is `flat`, in the buffers and the dtypes of the `first`."""
    if flat.layout is first.layout and flat.types() is first.types():
        first.layout.check_buffers(flat.buffers)
        return flat.buffers
    check_pair(
        "stack",
        ("tree 0", first.types_by_path()),
        (f"tree {n}", flat.types_by_path()),
        "All trees need the same paths and shapes.",
    )
    check_overflow("stack", flat, first)
    return regroup(first.layout, flat.source, dtypes=[x.dtype for x in first.buffers])


def unstack(tree: T) -> list[T]:
    """The trees along the leading axis of `tree`: the inverse of `stack`."""
    flat = flatten(tree).on_device()
    layout = flat.layout
    shapes = {path: found.shape for path, found in flat.types_by_path().items()}
    if not shapes:
        raise ArgumentError("unstack: the tree has no arrays, so it has no leading axis.")
    _check_first_axis("unstack", shapes, "Select the stacked leaves first.", least=0)
    check_outside_buffers("unstack", layout, flat.buffers, 1)
    return [flat.rebuild(rows) for rows in zip(*map(rows_of, flat.buffers), strict=True)]
