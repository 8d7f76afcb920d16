"""The two sides of a copy: which leaves of a target are written, and from where."""

from collections.abc import Mapping
from typing import Generic, NamedTuple, TypeVar

from paramtree._base.arrays import PyTree
from paramtree._base.errors import ArgumentTypeError
from paramtree._exec.device_sets import EQUAL_PATHS, Partners
from paramtree._exec.flat import AnyFlat, Flat
from paramtree._layout.scopes import read_scopes
from paramtree._layout.selectors import Where
from paramtree._tree.flatten import flatten

T = TypeVar("T")


class Sides(NamedTuple, Generic[T]):
    target: Flat[T]
    source: AnyFlat
    where: "Where | None"
    partners: Partners


def read_sides(
    what: str, target: T, source: PyTree, where: "Where | None", scopes: Mapping[str, str] | None
) -> Sides[T]:
    """The arguments of `what`, checked. With `scopes`, the source may be the target itself."""
    flat = flatten(target)
    if scopes is not None:
        is_one_tree = source is None or source is target
        partners = Partners(read_scopes(scopes, what), is_one_tree)
        return Sides(flat, flat if is_one_tree else flatten(source), where, partners)
    if source is None:
        raise ArgumentTypeError(
            f"{what} needs source=, or for two parts of one tree, scopes={{'target': 'online'}}."
        )
    return Sides(flat, flatten(source), where, EQUAL_PATHS)
