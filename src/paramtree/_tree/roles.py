"""What the nodes above a leaf say of it: its tags, and whether a Python number is an array."""

from collections.abc import Mapping
from typing import NamedTuple

from paramtree._base.arrays import NUMBERS
from paramtree._base.dtypes import DType, is_floating
from paramtree._layout.tags import RNG, STATE, TRAINABLE, Tags, default_tags
from paramtree._tree import flax
from paramtree._tree.equinox import is_equinox_module, is_equinox_state


class Role(NamedTuple):
    tags: Tags | None = None  # With `None`, a leaf's tags go by its dtype and its name.
    numbers: tuple[type, ...] = ()  # The Python numbers that are arrays. Others are settings.
    in_module: bool = False

    @property
    def in_variable(self) -> bool:
        return self.numbers is NUMBERS

    def tags_of(self, dtype: DType, path: str) -> Tags:
        if self.tags is None:
            return default_tags(dtype, path)
        return self.tags if is_floating(dtype) else self.tags - {TRAINABLE}


PLAIN = Role(numbers=(float,))  # In dicts, lists and tuples, a Python float is a parameter.
FIELD = Role()  # As an attribute of any other node, it is a setting.


def role_within(node: object, outer: Role) -> Role:
    """The role of what stands in `node`, which itself has the role `outer`."""
    if type(node) in (dict, list, tuple) and (outer is PLAIN or outer.in_module):
        return outer
    if flax.is_variable(node):
        return Role(_tags_of_variable(node), NUMBERS, in_module=True)
    if outer.tags:
        return outer
    if flax.is_nnx(node):
        return Role(Tags(), in_module=True)
    if is_equinox_state(node):
        return Role(Tags([STATE]), in_module=True)
    if is_equinox_module(node):
        return outer._replace(numbers=(), in_module=True)
    if outer.in_module or isinstance(node, (list, tuple)):
        return outer
    return PLAIN if isinstance(node, Mapping) else FIELD


def _tags_of_variable(variable: object) -> Tags:
    if isinstance(variable, flax.nnx_class("Param")):
        return Tags([TRAINABLE])
    return Tags([STATE, RNG] if isinstance(variable, flax.nnx_class("RngState")) else [STATE])
