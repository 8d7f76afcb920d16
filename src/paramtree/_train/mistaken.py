"""Noticing a transformation that was written for another tree than the one that it will see.

Its step is traced on both, and the two computations are compared.
"""

import re
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from paramtree._base.dtypes import Shape, wide
from paramtree._base.messages import shorten
from paramtree._base.paths import nest
from paramtree._layout.layout import Layout
from paramtree._model.computation import Computation
from paramtree._train.picking import rule_name
from paramtree._train.recipe import Recipe
from paramtree._train.views import shown
from paramtree._tree.mold import Mold
from paramtree.optim._keywords import OBJECTIVES, call_update, optax_promotion, stand_ins
from paramtree.optim._marks import marks_of

# A flat tree with more leaves is judged by one leaf of each name, such as `layers/*/w`.
_MAX_LEAVES = 100
_CHOOSE = (
    'Pass view="tree" to show it the tree as plain optax would, or view="params" to keep this '
    "and end the notice."
)


def view_notice(
    recipe: Recipe, mold: Mold, described: Sequence[tuple[Shape, Any]], view: str | None
) -> str:
    """The notice for `Optimizer.init`, or no text. `described` is of each path of the tree."""
    if view == "params" or (view == "tree" and not mold.is_flat):
        return ""
    found = []
    for n, tx in enumerate(recipe.transforms):
        if tx is not None and not marks_of(tx).elementwise:
            part, index = recipe.part(n).unpacked(), mold.layout.index
            rows = {path: described[index[path]] for path in part.paths}
            leaves = {p: jax.ShapeDtypeStruct(shape, wide(d)) for p, (shape, d) in rows.items()}
            if problem := _problem(tx, mold, part, leaves, view):
                found.append(f"Optimizer: in {rule_name(recipe, n)}, {problem}")
    return "\n".join(found)


def _problem(tx: Any, mold: Mold, part: Layout, leaves: dict[str, Any], view: str | None) -> str:
    paths = part.paths
    if mold.is_flat:
        paths = paths if len(paths) <= _MAX_LEAVES else _one_of_each_name(paths)
        own, flat = _both_traces(tx, nest, paths, leaves)
        if own and flat and own.differs_from(flat) and _ignores_names(tx, flat, paths, leaves):
            return (
                "a mask or labels look for the keys of nested dicts, and find none: the keys of "
                f"Params and Packed are whole paths, like '{shorten(paths[-1])}'.\nSelect by path, "
                "as in mask=lambda p: p.mask('**/kernel'), or train the nested tree under "
                'view="tree". To keep this and end the notice, pass view="params".'
            )
    else:
        own, flat = _both_traces(tx, lambda x: shown(mold, part, list(x.values())), paths, leaves)
        if own and (flat is None or own.differs_from(flat)):
            return (
                "the transformation acts otherwise than on the tree itself. It sees a Params, "
                f"whose keys are whole paths like '{shorten(paths[-1])}', so its masks or labels "
                f"pick other leaves, or fail.\n{_CHOOSE}"
            )
    is_like_params = mold.is_flat or (mold.kind is dict and not any("/" in p for p in paths))
    is_the_tree = is_like_params and part.paths == mold.layout.paths
    if view is None and own and own.searches and not is_the_tree:
        return f"value_fn will get a Params of the rule's leaves, and not the tree.\n{_CHOOSE}"
    return ""


@dataclass(frozen=True)
class _Trace:
    computation: Computation
    searches: bool  # Whether it calls the objective, as a line search does.

    def differs_from(self, other: "_Trace") -> bool:
        return not self.computation.is_same(other.computation)


def _both_traces(
    tx: Any, arrange: Callable[[dict[str, Any]], Any], paths: Sequence[str], leaves: dict[str, Any]
) -> tuple[_Trace | None, _Trace | None]:
    """The step on the tree that `arrange` makes from arrays by path, and with paths for keys."""
    # In the tree's own order, or a sum over the leaves would be another computation.
    order = jax.tree.leaves(arrange({path: path for path in paths}))
    leaves = {path: leaves[path] for path in paths}
    own = _trace(tx, arrange, leaves)
    return own, own and _trace(tx, lambda x: OrderedDict((p, x[p]) for p in order), leaves)


def _ignores_names(tx: Any, flat: _Trace, paths: Sequence[str], leaves: dict[str, Any]) -> bool:
    """Whether the step with paths for keys is the one with keys that mean nothing."""

    def unnamed(arrays: dict[str, Any]) -> Any:
        return OrderedDict(("?" * (n + 1), arrays[path]) for n, path in enumerate(paths))

    other = _trace(tx, unnamed, {path: leaves[path] for path in paths})
    return other is not None and not other.differs_from(flat)


def _trace(tx: Any, arrange: Callable[..., Any], leaves: dict[str, Any]) -> _Trace | None:
    """`None` if `tx` fails on such a tree."""
    calls = []

    # A line search refuses the keywords that neither it nor its objective names.
    def objective(params: Any, obj_fn: Any = None) -> Any:
        calls.append(True)
        return jnp.zeros(())

    def step(*both: list[Any]) -> Any:
        params, grads = (arrange(dict(zip(leaves, own, strict=True))) for own in both)
        keywords = stand_ins(grads) | dict.fromkeys(OBJECTIVES, objective)
        return call_update(tx, grads, tx.init(params), params, keywords)

    try:
        with optax_promotion():
            traced = jax.make_jaxpr(step)(*[list(leaves.values())] * 2)
    except Exception:
        return None
    return _Trace(Computation(traced), bool(calls))


def _one_of_each_name(paths: Sequence[str]) -> tuple[str, ...]:
    chosen = set({re.sub(r"\d+", "*", path): path for path in paths}.values())
    return tuple(path for path in paths if path in chosen)
