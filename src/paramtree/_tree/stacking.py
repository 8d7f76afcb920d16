"""A leading axis over trees or over numbered layers, and back."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from paramtree._base.arrays import Shape, shape_of
from paramtree._base.axes import rows_of, stack_rows
from paramtree._base.errors import ArgumentError, PathError, StructureError
from paramtree._base.messages import listing, shorten, some
from paramtree._base.paths import check_path, join, no_scope
from paramtree._exec.guards import on_device
from paramtree._exec.overflow import check_overflow
from paramtree._exec.regroup import regroup
from paramtree._layout.pairing import check_pair
from paramtree._layout.tags import PARTLY_FROZEN, TRAINABLE, Tags
from paramtree._tree.flatten import flatten
from paramtree._tree.params import Params, as_params, assemble, merge
from paramtree._tree.sameness import check_same_settings

T = TypeVar("T")


def stack_layers(params: Mapping[str, Any], scope: str) -> Params:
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
    span = params._layout.under(check_path(scope))
    if not span:
        raise PathError(f"stack_layers: {no_scope(scope, params._layout.paths)}")
    inside, rest = _split_off(params, span)
    children: dict[str, dict[str, str]] = {}  # For each, from a path inside it to the full one.
    for path in inside:
        child, _, name = path[len(scope) + 1 :].partition("/")
        children.setdefault(child, {})[name] = path
    layers = _in_order(children, scope)
    for n in range(1, len(layers)):
        _check_alike(params, scope, layers[0], layers[n], n)
    stacks = {name: stack_rows([inside[layer[name]] for layer in layers]) for name in layers[0]}
    tags = {name: _stack_tags({params.tags(layer[name]) for layer in layers}) for name in stacks}
    rows = ((join(scope, name), tags[name], x) for name, x in stacks.items())
    return merge(rest, assemble(rows, "stack_layers"))


def _stack_tags(found: set[Tags]) -> Tags:
    return found.pop() if len(found) == 1 else Tags([PARTLY_FROZEN]).union(*found)


def unstack_layers(params: Mapping[str, Any], scope: str) -> Params:
    """`params` with the stack at `scope` as `scope/0`, `scope/1`, ...: `stack_layers` undone."""
    params = as_params(params, "unstack_layers")
    layout = params._layout
    span = layout.under(check_path(scope))
    if scope in params:  # Each layer was a single leaf.
        span = range(layout.index[scope], layout.index[scope] + 1)
    if not span:
        raise PathError(f"unstack_layers: {no_scope(scope, layout.paths)}")
    inside, rest = _split_off(params, span)
    shapes, remedy = {p: x.shape for p, x in inside.items()}, "Name the scope that s.stack made."
    _check_first_axis(f"unstack_layers of '{shorten(scope)}'", shapes, remedy, least=1)
    found = [
        (f"{scope}/{n}{path[len(scope) :]}", params.tags(path), row)
        for path, x in inside.items()
        for n, row in enumerate(rows_of(x))
    ]
    return merge(rest, assemble(found, "unstack_layers"))


def _check_first_axis(what: str, shapes: Mapping[str, Shape], remedy: str, *, least: int) -> None:
    first = next(iter(shapes.values()))
    odd = (
        p for p, shape in shapes.items() if not shape or shape[:1] != first[:1] or shape[0] < least
    )
    if rows := [(path, f"has shape {shapes[path]}") for path in odd]:
        headline = f"{what}: leaves need the leading axis of the first, whose shape is {first}."
        raise StructureError(listing(headline, rows, remedy))


def _split_off(params: Params, span: range) -> tuple[dict[str, Any], Params]:
    """The arrays in `span` by path, and the rest of the tree."""
    paths, leaves = (
        items[span.start : span.stop] for items in (params._layout.paths, params._buffers)
    )
    rest = params._masked(bytes(i not in span for i in range(len(params))))
    return dict(zip(paths, on_device(paths, leaves), strict=True)), rest


def _in_order(children: dict[str, dict[str, str]], scope: str) -> list[dict[str, str]]:
    wanted = list(map(str, range(len(children))))
    if others := [name for name in children if not name.isascii() or not name.isdigit()]:
        raise StructureError(
            f"stack_layers: the children of '{shorten(scope)}' must be numbers, and these are not: "
            f"{some(others)}.\nMove them out of it, or turn a name like 'layer_0' into 'layer/0', "
            "with p.rename."
        )
    if missing := [name for name in wanted if name not in children]:
        extra = sorted(children.keys() - set(wanted))
        raise StructureError(
            f"stack_layers: '{shorten(scope)}' lacks layer {some(missing)}, and has {some(extra)}."
            "\nNumber the layers 0, 1, 2, ... without a gap, with p.rename."
        )
    return [children[name] for name in wanted]


def _check_alike(
    params: Params, scope: str, first: dict[str, str], other: dict[str, str], n: int
) -> None:
    ours, theirs = (
        (f"layer {i}", {join(scope, k): (params[p].shape, params[p].dtype) for k, p in x.items()})
        for i, x in ((0, first), (n, other))
    )
    remedy = "A stack needs equal layers. Move the odd one out with p.rename."
    check_pair("stack_layers", ours, theirs, remedy, fits=lambda a, b: a[0] == b[0])
    rows = [
        (join(scope, name), f"layer 0 {mine}, layer {n} {yours}")
        for name, path in first.items()
        if (mine := _traits(params, path)) != (yours := _traits(params, other[name]))
    ]
    if rows:
        headline = "stack_layers: a stack has one dtype and one set of tags, but its layers differ."
        remedy = (
            "Make them equal with pt.clone(p, dtype=), p.tag or p.untag, or move the odd layer "
            "out with p.rename."
        )
        raise StructureError(listing(headline, rows, remedy))


def _traits(params: Params, path: str) -> str:
    return f"{params[path].dtype} {sorted(params.tags(path) - {TRAINABLE})}"


def stack(trees: Iterable[T]) -> T:
    """One tree like the first, whose leaves have a leading axis over `trees`.

    Numbers, strings and functions that are no arrays are kept once, so they raise if they differ.
    Two functions are the same if their code is, and all that they are bound to or close over.
    """
    members = list(trees)
    flats = [flatten(tree).on_device() for tree in members]
    if not flats:
        raise ArgumentError("stack needs at least one tree.")
    first, columns = flats[0], []
    ours, dtypes = first.types_by_path(), [x.dtype for x in first.buffers]
    for n, flat in enumerate(flats):
        theirs = (f"tree {n}", flat.types_by_path())
        check_pair("stack", ("tree 0", ours), theirs, "All trees need the same paths and shapes.")
        check_overflow("stack", flat, first)
        columns.append(regroup(first.layout, flat.source, dtypes=dtypes))
    check_same_settings(members, first.layout.index)
    return first.rebuild(stack_rows(row) for row in zip(*columns, strict=True))


def unstack(tree: T) -> list[T]:
    """The trees along the leading axis of `tree`: the inverse of `stack`."""
    flat = flatten(tree).on_device()
    layout, shapes = flat.layout, {path: shape for path, (shape, _) in flat.types_by_path().items()}
    if not shapes:
        raise ArgumentError("unstack: the tree has no arrays, so it has no leading axis.")
    _check_first_axis("unstack", shapes, "Select the stacked leaves first.", least=0)
    if any(len(shape_of(flat.buffers[layout.places[m[0]][0]])) < 2 for m, _ in layout.shared):
        raise StructureError(
            "unstack: the leading axis lies inside the packed buffers. Call pt.unpack first, or "
            "stack packed trees instead of packing a stack."
        )
    return [flat.rebuild(row) for row in zip(*(rows_of(x) for x in flat.buffers), strict=True)]
