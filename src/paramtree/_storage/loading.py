"""`load`: a file's leaves, as `Params` or in the structure of a template."""

from collections.abc import Mapping
from itertools import compress
from typing import Any, TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from paramtree._storage.archive import Archive
from paramtree._storage.opening import PathLike, opened
from paramtree._tree import devices
from paramtree._tree.dtypes import (
    ARRAYS,
    HOST_ARRAYS,
    NUMBERS,
    Shape,
    canonical,
    cast,
    castable,
    to_host,
)
from paramtree._tree.errors import ArgumentError, Row, StructureError, listing, printable, some
from paramtree._tree.flat import Flat, flatten, settings
from paramtree._tree.layout import Mask, subset
from paramtree._tree.pairing import check_pair, described
from paramtree._tree.params import Params
from paramtree._tree.regroup import regroup
from paramtree._tree.selectors import Where, require_some, resolve
from paramtree._tree.spec import Spec
from paramtree.sharding._placement import Placement, checked_placement

T = TypeVar("T")


@overload
def load(
    path: PathLike,
    like: None = None,
    *,
    where: "Where | None" = None,
    placement: Placement | None = None,
    strict: bool = True,
) -> Params: ...
@overload
def load(
    path: PathLike,
    like: T,
    *,
    where: "Where | None" = None,
    placement: Placement | None = None,
    strict: bool = True,
) -> T: ...
def load(
    path: PathLike,
    like: Any = None,
    *,
    where: "Where | None" = None,
    placement: Placement | None = None,
    strict: bool = True,
) -> Any:
    """The leaves of a file: one of `save`'s, or someone else's. Nothing is ever unpickled.

    Args:
        path: A safetensors file, a Hugging Face folder, an Orbax directory or an `.npz`. In other
            people's safetensors and `.npz` files, the dots in a name become slashes.
        like: A tree that gives the result its structure, dtypes, tags and layouts. Abstract shapes
            will do, and a spec table gives `Params`. Without it the result is `Params`.
        where: Read only these leaves. With `like`, the others come from it.
        placement: Lay the result out by this.
        strict: With `False`, leaves that the file lacks come from `like`, and those that `like`
            lacks are dropped. A wrong shape or kind of dtype raises all the same.
    """
    with opened(path) as archive:
        if like is None:
            like = Params._of(
                archive.layout, (Spec(e.shape, e.dtype) for e in archive.entries.values())
            )
        flat = flatten(like, numbers=True)
        mask = resolve(flat.layout, where, "load")
        if where is not None:
            require_some(flat.layout, mask, "load")
        shardings = _shardings(like, flat, placement)
        if (
            isinstance(like, Mapping)
            and flat.buffers
            and all(isinstance(x, Spec) for x in flat.buffers)
        ):
            table = Params._of(flat.layout, flat.buffers)._masked(mask)
            flat, shardings, mask = (
                flatten(table),
                list(compress(shardings, mask)),
                table._layout.everything,
            )
        # A setting that the file lacks, like a dropout rate, stays as it is.
        absent = settings(like) - archive.entries.keys()
        mask = bytes(m and p not in absent for p, m in zip(flat.layout.paths, mask, strict=True))
        return flat.rebuild(_fill(archive, flat, mask, shardings, strict, where is not None))


def _shardings(like: Any, flat: Flat, placement: Placement | None) -> list[Any]:
    """Where each buffer goes. `None` leaves it to JAX."""
    if placement is not None:
        found = flat.buffers_of(checked_placement(placement, "load").shardings(like))
        return [s if isinstance(s, Sharding) else None for s in found]
    return [
        getattr(x, "sharding", None) if getattr(x, "committed", True) else None
        for x in flat.buffers
    ]


def _fill(
    archive: Archive, flat: Flat, mask: Mask, shardings: list[Any], strict: bool, partial: bool
) -> list[Any]:
    layout = flat.layout
    old = [np.asarray(x) if type(x) in NUMBERS else x for x in flat.buffers]
    ours = described(layout, old, mask)
    homes = {path: place[0] for path, place in zip(layout.paths, layout.places, strict=True)}
    check_pair(
        f"Loading '{printable(archive.file)}'",
        ("like", ours),
        ("the file", archive.describe()),
        "Pass strict=False to allow missing and extra paths, where= to read a part, or no like= "
        "and rename.",
        fits=_fits,
        allow_missing=not strict,
        allow_extra=not strict or partial,
    )
    part = subset(
        layout.unpacked(), bytes(path in ours and path in archive.entries for path in layout.paths)
    )
    if ours and not part.paths:
        raise StructureError(
            f"Loading '{printable(archive.file)}': it has none of the paths of like.\n"
            f"It has: {some(archive.layout.paths)}.\n"
            f"like has: {some(list(ours))}.\n"
            "Load it without like=, fit its names with .scope or .rename, and pass that to "
            "like.set."
        )
    rows: list[Row] = [
        (p, "") for p, b in homes.items() if p not in part.index and not isinstance(old[b], ARRAYS)
    ]
    if rows:
        headline = (
            f"Loading '{printable(archive.file)}': these leaves are not read, and like has no "
            "values for them."
        )
        raise StructureError(listing(headline, rows, "Pass a tree of arrays as like."))

    wanted = {}
    for path in part.paths:
        sharding = shardings[homes[path]]
        shared = sharding is not None and layout.index[path] in layout.packed_shapes
        wanted[path] = devices.replicated(sharding) if shared else sharding
    leaves = []
    for (path, sharding), value in zip(wanted.items(), archive.read(wanted), strict=True):
        template = flat.buffers[homes[path]]
        on_host = sharding is None and isinstance(template, (*NUMBERS, *HOST_ARRAYS))
        try:
            leaves.append(_convert(path, value, ours[path][1], sharding, on_host))
        except ArgumentError as error:
            raise ArgumentError(f"Loading '{printable(archive.file)}': {error}") from None
    buffers = regroup(layout, (part, leaves), (layout, old))
    return list(map(_finish, buffers, flat.buffers, shardings))


def _fits(ours: tuple[Shape, Any], theirs: tuple[Shape, Any]) -> bool:
    # Integers of any width pass here, and their values are checked as they are read.
    integers = all(jnp.issubdtype(side[1], jnp.integer) for side in (ours, theirs))
    return ours[0] == theirs[0] and (integers or castable(theirs[1], ours[1]))


def _convert(path: str, value: Any, dtype: Any, sharding: Any, on_host: bool) -> Any:
    if isinstance(value, jax.Array) and (value.dtype == dtype or castable(value.dtype, dtype)):
        return cast(value, dtype)
    if on_host:
        return to_host(path, value, dtype, copy=False)
    return jax.device_put(
        to_host(path, devices.to_numpy(value), canonical(dtype), copy=False), sharding
    )


def _finish(buffer: Any, template: Any, sharding: Any) -> Any:
    if sharding is None:
        return buffer.item() if type(template) in NUMBERS else buffer
    return (
        devices.put(buffer, sharding)
        if isinstance(buffer, jax.Array)
        else jax.device_put(buffer, sharding)
    )
