"""Noticing a transformation that was written for another tree than the one that it will see.

Its first step is traced on both, and each leaf's formulas are compared.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from paramtree._base.arrays import Shape
from paramtree._base.dtypes import standard_promotion, widen
from paramtree._base.messages import listing
from paramtree._base.paths import nest
from paramtree._layout.layout import Buffers, Layout
from paramtree._train.formulas import formulas
from paramtree._train.optax_call import as_optax_tree, from_optax_tree
from paramtree._train.rules import ResolvedRules
from paramtree._tree.structure import Structure
from paramtree.optim._transforms import OBJECTIVES, call_update, dummy_keywords, info_of

# A flat tree with more leaves is judged by one leaf of each name, such as `layers/*/w`.
_MAX_LEAVES = 100
_TO_KEEP = 'To keep this and end the notice, pass view="params".'
_SHOW_THE_TREE = f'Pass view="tree" to show it the tree as plain optax would. {_TO_KEEP}'
_SELECT_BY_PATH = (
    "Select by path, as in mask=lambda p: p.mask('**/kernel'), or train the tree in its own type "
    f'under view="tree". {_TO_KEEP}'
)


class _Step(NamedTuple):
    formulas: dict[str, Any]  # For each path.
    calls_objective: bool

    def differences(self, other: "_Step") -> list[tuple[str, str]]:
        return [(path, "") for path, own in self.formulas.items() if own != other.formulas[path]]


# From a way to arrange a rule's leaves to the step on that tree, or `None` where it fails.
_Tracer = Callable[[Callable[[Buffers], Any]], _Step | None]


def view_notice(
    resolved: ResolvedRules,
    structure: Structure,
    described: Sequence[tuple[Shape, Any]],
    view: str | None,
) -> str:
    """The notice for `Optimizer.init`, or no text. `described` is of each path of the tree."""
    if view == "params" or (view == "tree" and not structure.is_flat):
        return ""
    found, rows = [], dict(zip(structure.layout.paths, described, strict=True))
    for rule in resolved.active:
        if info_of(rule.tx).elementwise:
            continue
        whole_rule = rule.layout
        part = _sample(whole_rule) if structure.is_flat else whole_rule
        leaves = {p: jax.ShapeDtypeStruct(rows[p][0], widen(rows[p][1])) for p in part.paths}
        trace = partial(_trace, rule.tx, leaves)
        ours = trace(partial(as_optax_tree, None, part))
        problem = (
            _on_flat(trace, part, ours)
            if structure.is_flat
            else _on_own(trace, part, ours, structure)
        )
        if (
            view is None
            and ours
            and ours.calls_objective
            and not _is_the_tree(whole_rule, structure)
        ):
            problem = problem or (
                "value_fn or obj_fn will get a Params of the rule's leaves, and not the tree.\n"
                + _SHOW_THE_TREE
            )
        found += [f"Optimizer: in {rule}, {problem}"] if problem else []
    return "\n".join(found)


def _on_own(trace: _Tracer, part: Layout, ours: _Step | None, structure: Structure) -> str:
    """What differs from the step on the tree itself."""
    own = trace(partial(as_optax_tree, structure, part))
    if own is None:
        return ""
    sees = "the transformation sees a Params, whose keys are whole paths in sorted order"
    if ours is None:
        return f"{sees}, and fails on it. It works on the tree itself.\n{_SHOW_THE_TREE}"
    headline = f"{sees}. It steps these leaves otherwise than in the tree itself."
    return listing(headline, rows, _SHOW_THE_TREE) if (rows := own.differences(ours)) else ""


def _on_flat(trace: _Tracer, part: Layout, ours: _Step | None) -> str:
    """What differs from the step on a tree that `Params` or `Packed` may have been made from."""

    def nested(kind: type, buffers: Buffers) -> Any:
        return _retyped(nest(dict(zip(part.paths, buffers, strict=True))), kind)

    def unnamed(buffers: Buffers) -> Any:
        return {"?" * (n + 1): x for n, x in enumerate(buffers)}

    for kind in (dict, _Attributes) if ours else ():
        own = trace(partial(nested, kind))
        rows = own.differences(ours) if own and ours else []
        # A mask that was written for whole paths finds nothing in a nested tree.
        if own and rows and own != trace(unnamed):
            headline = (
                "a mask or labels look for the keys of a nested tree, but those of Params and "
                "Packed are whole paths. These leaves are stepped otherwise than in such a tree."
            )
            return listing(headline, rows, _SELECT_BY_PATH)
    return ""


def _is_the_tree(part: Layout, structure: Structure) -> bool:
    """Whether a `Params` of `part` can be used as the tree is."""
    is_flat = structure.is_flat or (
        structure.kind is dict and not any("/" in p for p in part.paths)
    )
    return is_flat and part.paths == structure.layout.paths


def _trace(tx: Any, leaves: dict[str, Any], arrange: Callable[[Buffers], Any]) -> _Step | None:
    calls = []

    # A line search refuses the keywords that neither it nor its objective names.
    def objective(params: Any, obj_fn: Any = None) -> Any:
        calls.append(True)
        return jnp.zeros(())

    def step(params: Any, grads: Any) -> Buffers:
        params, grads = arrange(params), arrange(grads)
        keywords = dummy_keywords(grads) | dict.fromkeys(OBJECTIVES, objective)
        return tuple(
            from_optax_tree(call_update(tx, grads, tx.init(params), params, keywords)[0])[1]
        )

    try:
        with standard_promotion():
            traced = jax.make_jaxpr(step)(*[tuple(leaves.values())] * 2)
        return _Step(dict(zip(leaves, formulas(traced, [*leaves] * 2), strict=True)), bool(calls))
    except Exception:
        return None


def _sample(layout: Layout) -> Layout:
    if len(layout.paths) <= _MAX_LEAVES:
        return layout
    chosen = set({re.sub(r"\d+", "*", path): path for path in layout.paths}.values())
    return layout.subset(bytes(path in chosen for path in layout.paths))


def _retyped(nested: Any, kind: type) -> Any:
    if not isinstance(nested, dict):
        return nested
    return kind({name: _retyped(child, kind) for name, child in nested.items()})


@jax.tree_util.register_pytree_with_keys_class
class _Attributes(dict[str, Any]):
    """Its keys look like the fields of a module."""

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        return [(jax.tree_util.GetAttrKey(name), x) for name, x in self.items()], tuple(self)

    @classmethod
    def tree_unflatten(cls, names: Any, children: Any) -> "_Attributes":
        return cls(zip(names, children, strict=True))
