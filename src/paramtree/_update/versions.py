"""The next version of a tree that `Delayed` or `Store` holds."""

import operator
from typing import TypeVar, cast

import jax

from paramtree._base.arrays import PyTree
from paramtree._exec.flat import Builder, Flat
from paramtree._exec.overflow import check_overflow
from paramtree._tree.flatten import flatten
from paramtree._update.elementwise import update_job
from paramtree._update.integers import with_ints_of
from paramtree._update.targets import Copy
from paramtree._update.timing import ALWAYS

T = TypeVar("T")


def overwrite(held: T, tree: PyTree, what: str, *, donate: bool = False) -> T:
    """The next version of a tree that `Delayed` or `Store` holds: a copy of all of `tree`."""
    flat, source = with_ints_of(what, flatten(held), flatten(tree))
    job = update_job(_Overwrite(what, 1), (flat.layout.everything,), flat.layout, source.layout)
    if source.layout is flat.layout and operator.eq(*map(jax.tree.structure, (tree, held))):
        # The result is rebuilt as the new tree, and so gets its settings.
        flat = Flat(flat.layout, flat.buffers, cast(Builder[T], source.builder), flat)
    check_overflow(what, source, flat)
    new, _ = job(flat, [source], ALWAYS, donate=donate)
    return new


class _Overwrite(Copy):
    sides = ("the held tree", "the new tree")
    remedy = unfit_remedy = "Every version needs the paths and shapes of the first."


def in_new_containers(tree: T) -> T:
    """The same arrays, so that a reader who edits a dict or a module does not edit the held one."""
    flat = flatten(tree)
    return flat.builder.build(flat.buffers, flat)
