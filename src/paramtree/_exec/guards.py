"""Buffers that JAX refuses: deleted, donated twice, or on other devices."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from paramtree._base.devices import MESH_CRASHES_ON_REFUSAL, home_of, is_concrete, to_device
from paramtree._base.dtypes import is_key
from paramtree._base.errors import DonationError, PlacementError, Row, listing, shorten
from paramtree._layout.layout import Buffers

# Why JAX refuses a call: a buffer is deleted, donated twice, or on other devices.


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


# Quick looks at the buffers of a call, for where JAX's own refusal would do harm.
#
# Elsewhere JAX refuses a bad call before it deletes anything, so the cause is sought only then.


class Guard:
    """Looks for a deleted array, and for a donated one that stands twice."""

    def check(self, call: Call) -> None:
        deleted = True in [x.is_deleted() for x in call.arrays]
        if deleted or (call.donated and not _stand_once(list(map(id, call.arrays)), call.donated)):
            check_usable(call)

    def note(self, new: Sequence[Buffers]) -> None:
        """Called with the new buffers of each call."""


class _BetweenSteps(Guard):
    """A later step may be refused when an earlier one has already used its buffers up.

    Only an address shows that two arrays share memory, as `device_put` can make them.
    """

    def check(self, call: Call) -> None:
        with suppress(ValueError, RuntimeError):  # A deleted or a split array has no one address.
            if _stand_once([x.unsafe_buffer_pointer() for x in call.arrays], call.donated):
                return
        check_usable(call)


class _OnMesh(Guard):
    """Where two arrays share memory on one device, the other devices run, and JAX then hangs.

    Addresses on a mesh cost more than a small update. So they are not read again in a loop, whose
    donated tree is the result of an earlier call.
    """

    def __init__(self) -> None:
        self._results = WeakValueDictionary[int, Any]()  # The first buffer of each, by `id`.

    def check(self, call: Call) -> None:
        if id(call.arrays[0]) not in self._results:
            check_usable(call)
        elif MESH_CRASHES_ON_REFUSAL:
            super().check(call)

    def note(self, new: Sequence[Buffers]) -> None:
        self._results[id(new[0][0])] = new[0][0]


def guard_for(in_steps: bool, on_mesh: bool, donates: bool) -> Guard | None:
    if donates and in_steps:
        return _BetweenSteps()
    if donates and on_mesh:
        return _OnMesh()
    return Guard() if on_mesh and MESH_CRASHES_ON_REFUSAL else None


def _stand_once(keys: Sequence[Any], n: int) -> bool:
    """Whether none of the first `n` keys occurs again."""
    first = set(keys[:n])
    return len(first) == n and first.isdisjoint(keys[n:])
