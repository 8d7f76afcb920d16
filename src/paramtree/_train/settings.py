"""Python floats that are not trained. A state names them, since `jit` makes arrays of them."""

import dataclasses
import re
from collections.abc import Container, Sequence
from typing import TypeVar

import jax

from paramtree._base.arrays import PyTree
from paramtree._base.errors import ArgumentTypeError
from paramtree._base.messages import listing
from paramtree._base.paths import first_in, join
from paramtree._base.tracing import is_tracer
from paramtree._exec.flat import AnyFlat
from paramtree._layout.tags import TRAINABLE
from paramtree._train.rules import ResolvedRules
from paramtree._tree.equinox import is_equinox_module
from paramtree._tree.flatten import flatten, paths_in_fields, settings
from paramtree._tree.flax import is_nnx
from paramtree._tree.keys import Keys, key_path
from paramtree._tree.node import is_node

T = TypeVar("T")


def find_settings(params: T, earlier: Sequence[str]) -> tuple[T, tuple[str, ...]]:
    """Find the paths of the Python floats that would be trained if they were arrays.

    Those that were settings `earlier`, and have gone through `jit` since, become floats again.
    """
    if earlier:
        flat = flatten(params)
        rows = zip(flat.layout.buffer_names, flat.buffers, strict=True)
        params = flat.rebuild(
            float(x) if path in earlier and _is_weak(x) and not is_tracer(x) else x
            for path, x in rows
        )
    layout = flatten(params, numbers=True).layout
    found = [path for path in settings(params) if TRAINABLE in layout.tags[layout.index[path]]]
    return params, tuple(sorted(found))


def check_no_lost_settings(params: PyTree, flat: AnyFlat, resolved: ResolvedRules) -> None:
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


def check_no_floats_in_tuples(params: PyTree, settings: Container[str]) -> None:
    """Raise for a setting that is a field of a NamedTuple outside any module."""
    paths: list[str] = []

    def visit(keys: Keys, node: object) -> bool:
        if isinstance(node, tuple):
            fields = (join(key_path(keys), name) for name in getattr(node, "_fields", ()))
            paths.extend(path for path in fields if path in settings)
        return is_node(node) or is_nnx(node) or is_equinox_module(node)

    if settings:
        jax.tree.leaves_with_path(params, visit, is_leaf_takes_path=True)
    if paths:
        headline = (
            "Optimizer.init: these Python floats stand in a NamedTuple. optax would train them, "
            "and here they would stay as they are."
        )
        remedy = (
            "Make a parameter an array, as in jnp.float32(0.0). To keep them all as they are, give "
            "the Optimizer where='**'."
        )
        raise ArgumentTypeError(listing(headline, paths, remedy))


def _declared_as_float(tree: PyTree) -> set[str]:
    """The paths of the dataclasses' fields whose types name `float` and no array."""
    found: set[str] = set()

    def visit(keys: Keys, node: object) -> bool:
        if dataclasses.is_dataclass(node):
            for field in dataclasses.fields(node):
                annotation = str(field.type)
                if re.search(r"\bfloat\b", annotation) and "array" not in annotation.lower():
                    found.add(join(key_path(keys), field.name))
        return False

    jax.tree.leaves_with_path(tree, visit, is_leaf_takes_path=True)
    return found


def _is_weak(x: object) -> bool:
    """Whether `x` is what JAX makes of a Python number."""
    return isinstance(x, jax.Array) and not x.shape and jax.typeof(x).weak_type
