"""Catching a mask that looks for the name of an NNX variable in the last key of its path.

`nnx.Optimizer` takes the arrays out of their variables for each update, so it works there.
In `nnx.state` the last key is `.value`, and it would find nothing.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import jax
from jax.tree_util import DictKey, GetAttrKey

from paramtree._base.arrays import PyTree
from paramtree._base.errors import ArgumentError
from paramtree._tree import flax
from paramtree._tree.keys import Keys, key_name
from paramtree.optim._transforms import Transform


class _Answers(list[bool | str]):
    """What a mask says of each variable. It rides in a treedef, so it needs a hash."""

    __hash__ = object.__hash__  # type: ignore[assignment]


_Static = tuple[Hashable, _Answers]


@jax.tree_util.register_pytree_with_keys_class
@dataclass(eq=False)
class _Probe:
    """Stands in for a variable. It has the array under `key`, and notes a mask's answer for it."""

    value: object
    key: Hashable
    answers: _Answers

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Hashable, object]], _Static]:
        return [(self.key, self.value)], (self.key, self.answers)

    @classmethod
    def tree_unflatten(cls, static: _Static, children: Sequence[object]) -> "_Probe":
        key, answers = static
        (value,) = children
        if isinstance(value, (bool, str)):  # A mask or a label has been mapped over the tree.
            answers.append(value)
        return cls(value, key, answers)


def check_last_key(tx: Transform, tree: PyTree) -> None:
    """Raise if a mask of `tx` would heed a variable's name as the last key, which `tree` lacks."""
    if not any(map(flax.is_variable, jax.tree.leaves(tree, flax.is_variable))):
        return
    without_names = _ask(tx, tree, lambda name: DictKey(""))
    if not without_names:
        return
    heeds_names = _ask(tx, tree, DictKey) != without_names
    finds_none = _ask(tx, tree, lambda name: GetAttrKey(flax.VALUE)) == without_names
    if heeds_names and finds_none:
        raise ArgumentError(
            "Optimizer: a mask or labels look for a variable's name in the last key of its path, "
            "and would find none. They get nnx.state(model, nnx.Param), whose paths end in .value."
            "\nTest path[-2].key, or use nnx.map_state or a selector, as in "
            "pt.optim.adamw(..., mask='**/kernel')."
        )


def _ask(tx: Transform, tree: PyTree, last_key: Callable[[str], Hashable]) -> _Answers | None:
    """The answers of the masks of `tx`, where each variable's array is under `last_key(name)`."""
    answers = _Answers()

    def probe(keys: Keys, x: PyTree) -> object:
        if not keys or not flax.is_variable(x):
            return x
        return _Probe(x.get_value(), last_key(key_name(keys[-1])), answers)

    try:
        jax.eval_shape(tx.init, jax.tree.map_with_path(probe, tree, is_leaf=flax.is_variable))
    except Exception:  # The mask needs real variables, and so it was written for them.
        return None
    return answers
