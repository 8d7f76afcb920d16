"""Telling `jax.export` how to write our pytree nodes. The names and the JSON are kept for good."""

import json
from collections.abc import Callable
from typing import Any

import jax

from paramtree._layout.layout import Layout, Shared


def exportable(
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
    return {"paths": layout.paths, "tags": list(map(sorted, layout.tags)), "shared": layout.shared}


def read_layout(data: Any) -> Layout:
    shared = (Shared(tuple(group), tuple(map(tuple, shapes))) for group, shapes in data["shared"])
    return Layout(data["paths"], map(frozenset, data["tags"]), shared)
