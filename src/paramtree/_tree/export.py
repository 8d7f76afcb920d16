"""Telling `jax.export` how to write our pytree nodes. The names and the JSON never change."""

import json
from collections.abc import Callable
from typing import Any

import jax

from paramtree._layout.layout import Layout, Shared


def register_export(
    cls: type,
    write: Callable[[Any], Any] = list,
    read: Callable[[Any], Any] = tuple,
) -> None:
    """Register `cls`. `write` and `read` take its static data to and from what JSON holds."""
    jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=f"paramtree.{cls.__name__}",
        serialize_auxdata=lambda static: json.dumps(write(static)).encode(),
        deserialize_auxdata=lambda data: read(json.loads(data)),
    )


def write_layout(layout: Layout) -> Any:
    data = {"paths": layout.paths, "tags": list(map(sorted, layout.tags)), "shared": layout.shared}
    return data | {"origin": layout.origin} if layout.origin else data


def read_layout(data: Any) -> Layout:
    shared = (Shared(tuple(group), tuple(map(tuple, shapes))) for group, shapes in data["shared"])
    return Layout(data["paths"], map(frozenset, data["tags"]), shared, data.get("origin", ""))
