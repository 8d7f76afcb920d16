"""Showing a transformation the whole tree in its own type, as `view="tree"` does."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from itertools import compress
from typing import Any

import optax

from paramtree._base.errors import ParamtreeError
from paramtree._exec.regroup import Source, regroup
from paramtree._layout.layout import Layout, subset
from paramtree._tree.flatten import flatten
from paramtree._tree.mold import Mold
from paramtree._tree.packed import tree_of
from paramtree.optim._keywords import OBJECTIVES
from paramtree.optim._marks import marks_of

_SEES_PARAMS = (
    "The transformation sees a Params of its rule's leaves, whose keys are whole paths. If its "
    'masks, labels or value_fn were written for the tree itself, pass view="tree" to the Optimizer.'
)
_SEES_THE_TREE = (
    'Under view="tree" the transformation sees the whole tree, with optax.MaskedNode for the '
    "arrays outside its rule and None for other leaves. It sees a Packed as Params."
)


def shown(mold: Mold | None, layout: Layout, buffers: Sequence[Any]) -> Any:
    """What a transformation sees of its rule's leaves. With a `mold`, they stand in that tree."""
    if mold is None:
        return tree_of(layout, buffers)
    own, masked = dict(zip(layout.paths, buffers, strict=True)), optax.MaskedNode()
    return mold.without_settings().fill_leaves([own.get(p, masked) for p in mold.layout.paths])


def unmasked(tree: Any) -> Source:
    """The arrays in what `shown` gave, or in a tree like it."""
    layout, buffers = flatten(tree).source
    kept = bytes(not isinstance(x, optax.MaskedNode) for x in buffers)
    return (subset(layout, kept), list(compress(buffers, kept))) if 0 in kept else (layout, buffers)


def on_every_leaf(extra: Mapping[str, Any], mold: Mold, *params: Source) -> dict[str, Any]:
    """The keywords of a step, whose objective gets the leaves outside a rule from `params`."""

    def completed(objective: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(objective)  # optax reads from its signature which keywords to pass.
        def whole(tree: Any, *args: Any, **kw: Any) -> Any:
            return objective(mold.fill(regroup(mold.layout, unmasked(tree), *params)), *args, **kw)

        return whole

    return {name: completed(x) if name in OBJECTIVES else x for name, x in extra.items()}


@contextmanager
def explaining(tx: Any, mold: Mold | None) -> Iterator[None]:
    """Tell, below an error from someone else's transformation, what that was given."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, ParamtreeError) and not marks_of(tx).elementwise:
            error.add_note(_SEES_PARAMS if mold is None else _SEES_THE_TREE)
        raise
