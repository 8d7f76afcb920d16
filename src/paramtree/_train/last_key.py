"""Catching a mask that looks for the name of an NNX variable in the last key of its path.

`nnx.Optimizer` takes the arrays out of their variables for each update, so it works there.
In `nnx.state` the last key is `.value`, and it would find nothing.
"""

from contextlib import suppress
from typing import Any

import jax
from jax.tree_util import DictKey, GetAttrKey

from paramtree._base.arrays import PyTree
from paramtree._base.errors import ArgumentError
from paramtree._tree import flax
from paramtree._tree.flatten import key_name
from paramtree.optim._transforms import Transform


@jax.tree_util.register_pytree_with_keys_class
class _Probe:
    """It stands for a variable, has its array under any key, and hears a mask's answer for it."""

    def __init__(self, value: Any, key: Any, answers: "_Answers") -> None:
        self.value, self.key, self.answers = value, key, answers

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        return [(self.key, self.value)], (self.key, self.answers)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> "_Probe":
        (value,), (key, answers) = children, static
        if isinstance(value, (bool, str)):
            answers.append(value)
        return cls(value, key, answers)


class _Answers(list[Any]):
    __hash__ = object.__hash__  # type: ignore[assignment]


def check_last_key(tx: Transform, tree: PyTree) -> None:
    """Raise if a mask of `tx` heeds a name as the last key of `tree`, and no key that is there."""

    def ask(make_key: Any) -> list[Any] | None:
        answers = _Answers()

        def probe(keys: Any, x: Any) -> Any:
            if not keys or not flax.is_variable(x):
                return x
            return _Probe(x.get_value(), make_key(key_name(keys[-1])), answers)

        with suppress(Exception):  # Then it needs real variables, and so was written for them.
            jax.eval_shape(tx.init, jax.tree.map_with_path(probe, tree, is_leaf=flax.is_variable))
            return answers
        return None

    if not any(map(flax.is_variable, jax.tree.leaves(tree, flax.is_variable))):
        return
    unnamed = ask(lambda _: DictKey(""))
    if unnamed and ask(DictKey) != unnamed == ask(lambda _: GetAttrKey(flax.VALUE)):
        raise ArgumentError(
            "Optimizer: a mask or labels look for a variable's name in the last key of its path, "
            "and would find none. They get nnx.state(model, nnx.Param), whose paths end in .value."
            "\nTest path[-2].key, or use nnx.map_state or a selector, as in "
            "pt.optim.adamw(..., mask='**/kernel')."
        )
