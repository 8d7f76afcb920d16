"""Telling `jax.export` how to write our pytree nodes. The names and the JSON never change."""

import json
from collections.abc import Callable
from typing import Any

import jax

from paramtree._layout.layout import Layout, Shared


def register_export(
    cls: type,
    write: Callable[[Any], object] = list,
    read: Callable[[Any], object] = tuple,
) -> None:
    """Register `cls`. `write` and `read` take its static data to and from what JSON holds."""
    jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=f"paramtree.{cls.__name__}",
        serialize_auxdata=lambda static: json.dumps(write(static)).encode(),
        deserialize_auxdata=lambda data: read(json.loads(data)),
    )


def write_layout(layout: Layout) -> dict[str, object]:
    data: dict[str, object] = {
        "paths": layout.paths,
        "tags": [sorted(tags) for tags in layout.tags],
        "shared": layout.shared,
    }
    if layout.origin:
        data["origin"] = layout.origin
    return data


def read_layout(data: dict[str, Any]) -> Layout:
    # JSON gives lists, and a layout needs values that hash.
    tags = map(frozenset, data["tags"])
    shared = [Shared(tuple(group), tuple(map(tuple, shapes))) for group, shapes in data["shared"]]
    return Layout(data["paths"], tags, shared, data.get("origin", ""))
