"""Splitting a call's arguments into the part that is traced and the part that is not."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jax.tree_util import PyTreeDef

from paramtree._base.arrays import Array, PyTree, check_fits_int32
from paramtree._base.errors import ArgumentError
from paramtree._tree.keys import key_names

_TRACED = object()


class StaticArgs(NamedTuple):
    """A pytree with holes where its traced leaves were."""

    treedef: PyTreeDef
    leaves: tuple[object, ...]

    def fill(self, traced: Sequence[object]) -> PyTree:
        values = iter(traced)
        return self.treedef.unflatten([next(values) if x is _TRACED else x for x in self.leaves])


def check_integers(tree: PyTree, traced: Sequence[object]) -> None:
    """Raise if one of `traced`, the leaves of `tree` that go to a program, would wrap there."""
    try:
        for x in traced:
            check_fits_int32("an argument", x)
    except ArgumentError:
        # Only now is its path worth finding.
        for keys, x in jax.tree.leaves_with_path(tree):
            try:
                check_fits_int32("/".join(key_names(keys)), x)
            except ArgumentError as error:
                raise ArgumentError(f"{error} If nothing uses it, leave it out.") from None
        raise


def split_static(
    tree: PyTree, is_traced: Callable[[object], bool]
) -> tuple[list[Array], StaticArgs]:
    leaves, treedef = jax.tree.flatten(tree)
    holes = tuple([_TRACED if is_traced(x) else x for x in leaves])
    traced = [x for x, hole in zip(leaves, holes, strict=True) if hole is _TRACED]
    return traced, StaticArgs(treedef, holes)
