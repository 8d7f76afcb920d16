"""Why JAX refuses a call: a buffer is deleted, donated twice, or on other devices."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from paramtree._base.dtypes import is_key, to_device
from paramtree._base.errors import DonationError, PlacementError
from paramtree._base.messages import Row, listing, shorten
from paramtree._base.shardings import home_of
from paramtree._base.tracing import is_concrete
from paramtree._layout.layout import Buffers


def on_device(names: Sequence[str], buffers: Sequence[Any]) -> Buffers:
    """`buffers` as JAX arrays that are alive."""
    check_alive(names, buffers)
    return tuple(map(to_device, names, buffers))


def check_alive(names: Iterable[str], buffers: Sequence[Any]) -> None:
    gone: list[Row] = [
        (name, "")
        for name, x in zip(names, buffers, strict=True)
        if is_concrete(x) and x.is_deleted()
    ]
    if gone:
        headline = "These leaves were deleted, most likely by a call that donates."
        remedy = "Go on with the tree that that call returned, or pt.clone a tree before donating."
        raise DonationError(listing(headline, gone, remedy)) from None


def look_sound(arrays: Sequence[Any], donated: int, by_address: bool) -> bool:
    """A quick test that `arrays` are alive, and that the first `donated` of them stand once.

    Only an address shows that two arrays share memory, as `device_put` can make them.
    """
    if not donated or not by_address:
        alive = True not in [x.is_deleted() for x in arrays]
        return alive and (not donated or _stand_once(list(map(id, arrays)), donated))
    with suppress(ValueError, RuntimeError):  # A deleted or a split array has no one address.
        return _stand_once([x.unsafe_buffer_pointer() for x in arrays], donated)
    return False


def _stand_once(keys: Sequence[Any], n: int) -> bool:
    first = set(keys[:n])
    return len(first) == n and first.isdisjoint(keys[n:])


def check_distinct(what: str, names: Sequence[str], arrays: Sequence[Any], donated: int) -> None:
    """Raise if one of the first `donated` arrays shares its memory with another."""
    first: dict[Any, int] = {}
    rows: list[Row] = []
    for i, x in enumerate(arrays if donated else ()):
        earlier = first.setdefault(_address(x), i)
        if earlier != i and earlier < donated:
            rows.append((names[earlier], f"is the same buffer as {shorten(names[i])}"))
    if rows:
        headline = f"{what}: a donated buffer stands twice in the call. Nothing was deleted."
        remedy = "Give each tree buffers of its own with pt.clone, or pass donate=False."
        raise DonationError(listing(headline, rows, remedy)) from None


def _address(x: Any) -> Any:
    if x.size == 0 or x.is_deleted() or is_key(x.dtype):
        return id(x)
    return x.addressable_data(0).unsafe_buffer_pointer()


def check_together(what: str, names: Sequence[str], arrays: Sequence[Any]) -> None:
    """Raise if `arrays` are committed to different sets of devices."""
    first: dict[Any, Row] = {}
    for name, x in zip(names, arrays, strict=True):
        if x.committed:
            ids = sorted(device.id for device in x.sharding.device_set)
            first.setdefault(home_of(x.sharding), (name, f"is on devices {shorten(ids)}"))
    if len(first) > 1:
        headline = f"{what}: one call cannot take arrays from different sets of devices."
        remedy = "Bring them together with pt.sharding.place or placement.batch."
        raise PlacementError(listing(headline, list(first.values()), remedy)) from None
