"""The state of an optimizer's rules. The field names are paths in saved files."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax

from paramtree._tree.exporting import exportable
from paramtree._tree.packed import Packed
from paramtree._tree.params import Params

# For each rule the paths of its parameters, or `None` where its state needs no label.
Labels = tuple[tuple[str, ...] | None, ...]


class OptState(NamedTuple):
    rules: tuple[Any, ...]  # optax's state for each rule, in the order of the table.
    residual: Params | Packed | None  # What rounding took from the 16-bit parameters.


class LabelledRules(tuple[Any, ...]):
    """`OptState.rules`, where a state has arrays whose paths do not name the rule's parameters.

    A tuned rate is such an array. Without its label it would fit any other rule.
    """

    labels: Labels


def labelled(rules: Iterable[Any], labels: Labels) -> tuple[Any, ...]:
    return _unflatten(labels, rules) if any(labels) else tuple(rules)


def _unflatten(labels: Any, rules: Iterable[Any]) -> LabelledRules:
    result = LabelledRules(rules)
    result.labels = labels
    return result


def labels_of(rules: tuple[Any, ...]) -> Labels:
    return rules.labels if isinstance(rules, LabelledRules) else (None,) * len(rules)


jax.tree_util.register_pytree_with_keys(
    LabelledRules,
    lambda rules: ([(jax.tree_util.SequenceKey(n), x) for n, x in enumerate(rules)], rules.labels),
    _unflatten,
    lambda rules: (tuple(rules), rules.labels),
)
exportable(LabelledRules, read=lambda labels: tuple(paths and tuple(paths) for paths in labels))
jax.export.register_namedtuple_serialization(OptState, serialized_name="paramtree.OptState")
