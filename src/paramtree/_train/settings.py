"""Python floats that are settings. Under a user's `jit` they are arrays, so a state names them."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any, TypeVar

import jax

from paramtree._base.arrays import PyTree
from paramtree._base.errors import ArgumentTypeError
from paramtree._base.messages import listing
from paramtree._base.paths import first_in, join
from paramtree._base.tracing import is_tracer
from paramtree._exec.job import Flat
from paramtree._layout.layout import TRAINABLE
from paramtree._train.rules import ResolvedRules
from paramtree._tree.flatten import flatten, key_path, paths_in_fields, settings

T = TypeVar("T")


def find_settings(params: T, earlier: Sequence[str]) -> tuple[T, tuple[str, ...]]:
    """Find their paths. Those that were settings `earlier` and went through `jit` are so again."""
    if earlier:
        flat = flatten(params)
        rows = zip(flat.layout.buffer_names, flat.buffers, strict=True)
        params = flat.rebuild(
            float(x) if path in earlier and _is_weak(x) and not is_tracer(x) else x
            for path, x in rows
        )
    layout, found = flatten(params, numbers=True).layout, settings(params)
    return params, tuple(sorted(p for p in found if TRAINABLE in layout.tags[layout.index[p]]))


def check_no_lost_settings(params: PyTree, flat: Flat[Any], resolved: ResolvedRules) -> None:
    """Raise for a field to be trained that looks like a Python float after `jit`."""
    fields = paths_in_fields(flat)
    rows = zip(flat.layout.buffer_names, flat.buffers, strict=True)
    weak = {p: x for p, x in rows if p in fields and p in resolved.trained.index and _is_weak(x)}
    declared = _declared_as_float(params) if weak else set()
    if paths := [path for path, x in weak.items() if is_tracer(x) or first_in(declared, path)]:
        headline = (
            "Optimizer.init: these fields may be parameters, or Python floats that a JAX transform "
            "has made arrays."
        )
        remedy = (
            "Give a parameter a dtype, as in jnp.float32(1.0). Make a setting static or a float "
            "again, or leave it out with where=."
        )
        raise ArgumentTypeError(listing(headline, paths, remedy))


def _declared_as_float(tree: PyTree) -> set[str]:
    """The paths of the dataclasses' fields whose types name `float` and no array."""
    found: set[str] = set()

    def visit(keys: Any, node: Any) -> bool:
        for field in dataclasses.fields(node) if dataclasses.is_dataclass(node) else ():
            if re.search(r"\bfloat\b", text := str(field.type)) and "array" not in text.lower():
                found.add(join(key_path(keys), field.name))
        return False

    jax.tree.leaves_with_path(tree, visit, is_leaf_takes_path=True)
    return found


def _is_weak(x: Any) -> bool:
    """Whether `x` is what JAX makes of a Python number."""
    return isinstance(x, jax.Array) and not x.shape and jax.typeof(x).weak_type
