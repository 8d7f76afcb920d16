"""Why JAX refuses a call: a buffer is deleted, donated twice, or on other devices."""

from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from paramtree._base.dtypes import is_key
from paramtree._base.errors import DonationError, PlacementError
from paramtree._base.messages import Row, listing, shorten
from paramtree._base.shardings import home_of, to_device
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


class Call(NamedTuple):
    """All arrays of one call of a job."""

    what: str
    names: Sequence[str]  # Of those at the start, which belong to trees.
    arrays: Sequence[Any]
    donated: int  # How many at the start are donated.

    def named(self) -> list[tuple[str, Any]]:
        return list(zip_longest(self.names, self.arrays, fillvalue="another argument"))


def explain(refusal: Exception, call: Call) -> None:
    """Raise our own error for the cause of JAX's `refusal`, if it has a known one."""
    if "delet" in str(refusal) or "donat" in str(refusal):
        check_usable(call)
    if "incompatible devices" in str(refusal):
        _check_together(call)


def check_usable(call: Call) -> None:
    """Raise if an array is deleted, or if a donated one shares its memory with another."""
    named = call.named()
    check_alive([name for name, _ in named], call.arrays)
    first: dict[Any, int] = {}
    rows: list[Row] = []
    for i, (name, x) in enumerate(named if call.donated else ()):
        earlier = first.setdefault(_address(x), i)
        if earlier != i and earlier < call.donated:
            rows.append((call.names[earlier], f"is the same buffer as {shorten(name)}"))
    if rows:
        headline = f"{call.what}: a donated buffer stands twice in the call. Nothing was deleted."
        remedy = "Give each tree buffers of its own with pt.clone, or pass donate=False."
        raise DonationError(listing(headline, rows, remedy)) from None


def _address(x: Any) -> Any:
    if x.size == 0 or x.is_deleted() or is_key(x.dtype):
        return id(x)
    return x.addressable_data(0).unsafe_buffer_pointer()


def _check_together(call: Call) -> None:
    """Raise if the arrays are committed to different sets of devices."""
    first: dict[Any, Row] = {}
    for name, x in call.named():
        if x.committed:
            ids = sorted(device.id for device in x.sharding.device_set)
            first.setdefault(home_of(x.sharding), (name, f"is on devices {shorten(ids)}"))
    if len(first) > 1:
        headline = f"{call.what}: one call cannot take arrays from different sets of devices."
        remedy = "Bring them together with pt.sharding.place or placement.batch."
        raise PlacementError(listing(headline, list(first.values()), remedy)) from None
