"""`materialize`: from specs to arrays."""

from collections.abc import Mapping
from typing import Any

import jax

from paramtree._base.dtypes import typed_key
from paramtree._base.errors import ArgumentTypeError
from paramtree._base.messages import shorten
from paramtree._model.drawing import Stacked as Stacked  # Pickles of 0.1.0 look for it here.
from paramtree._model.drawing import drawn
from paramtree._tree.mapping import read_mapping
from paramtree._tree.packed import params_of
from paramtree._tree.params import Params
from paramtree._tree.spec import Spec
from paramtree.sharding._placement import Placement, checked_placement


def materialize(
    specs: Mapping[str, Any], key: jax.Array, *, placement: Placement | None = None
) -> Params:
    """The arrays that `specs` describe.

    Args:
        specs: From path to `Spec`, flat or nested.
        key: One random key. Each variable folds a 64-bit hash of its path into it.
        placement: Create each variable in its sharding. The values are the same without it.

    Returns:
        `Params` with the paths, shapes, dtypes and tags of `specs`.

    Raises:
        ArgumentTypeError: If a leaf is no `Spec`, or has no initializer.

    Examples:
        >>> table = {"w": pt.Spec((2,), jnp.float32, pt.initializers.ones())}
        >>> pt.materialize(table, jax.random.key(0))["w"]
        Array([1., 1.], dtype=float32)
    """
    (layout, table), key = read_mapping(specs, "materialize"), typed_key(key, "materialize")
    for path, spec in zip(layout.buffer_names, table, strict=True):
        if not isinstance(spec, Spec) or not callable(spec.init):
            raise ArgumentTypeError(
                f"materialize: '{shorten(path)}' has no initializer. Describe it as "
                "pt.Spec(shape, dtype, init), with an init such as pt.initializers.zeros()."
            )
    shardings: list[Any] = [None] * len(table)
    if placement is not None:
        shapes = [spec.shape for spec in table]
        shardings = checked_placement(placement, "materialize")._of_paths(layout, shapes)
    return params_of(layout, drawn(key, layout.paths, table, shardings))
