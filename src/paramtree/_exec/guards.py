"""Buffers that JAX refuses: deleted, donated twice, or on other devices.

JAX nearly always refuses a bad call before it deletes anything, so the cause is sought only then.
Where its refusal would come too late or do harm, a `Guard` looks at the buffers first.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, repeat
from typing import NamedTuple
from weakref import WeakValueDictionary

import jax

from paramtree._base.arrays import Array, PyTree
from paramtree._base.devices import MESH_CRASHES_ON_REFUSAL, to_device
from paramtree._base.dtypes import is_key
from paramtree._base.errors import DonationError, PlacementError
from paramtree._base.messages import Row, listing, shorten
from paramtree._base.shardings import devices_of, home_of
from paramtree._base.tracing import is_concrete
from paramtree._layout.layout import Buffers, Cover


def on_device(names: Sequence[str], buffers: Sequence[Array]) -> Buffers:
    """Make `buffers` JAX arrays. Raise if one is deleted."""
    check_alive(names, buffers)
    if all(issubclass(kind, jax.Array) for kind in set(map(type, buffers))):
        return tuple(buffers)
    return tuple(map(to_device, names, buffers))


def check_alive(names: Iterable[str], buffers: Sequence[Array]) -> None:
    with suppress(AttributeError, TypeError):  # The quick way takes concrete JAX arrays alone.
        if True not in [x.is_deleted() for x in buffers]:
            return
    gone = [n for n, x in zip(names, buffers, strict=True) if is_concrete(x) and x.is_deleted()]
    if gone:
        headline = "These leaves were deleted, most likely by a call that donates."
        remedy = "Go on with the tree that that call returned, or pt.clone a tree before donating."
        raise DonationError(listing(headline, gone, remedy)) from None


class Call(NamedTuple):
    """One call of a job."""

    what: str
    covers: Sequence[Cover]
    columns: Sequence[Buffers]  # What each cover has picked.
    operands: PyTree
    donated: int  # How many of the columns, from the first.

    def arrays(self) -> list[Array]:
        others = [x for x in jax.tree.leaves(self.operands) if isinstance(x, jax.Array)]
        return [*chain(*self.columns, others)]

    def names(self) -> Iterator[str]:
        return chain(*(cover.names for cover in self.covers), repeat("another argument"))

    def count_donated(self) -> int:
        return sum(map(len, self.columns[: self.donated]))


def check_usable(call: Call) -> None:
    """Raise if an array is deleted, or if a donated one shares its memory with another."""
    arrays = call.arrays()
    donated = call.count_donated()
    names = list(islice(call.names(), len(arrays)))
    check_alive(names, arrays)
    if not donated:
        return
    first: dict[int, int] = {}  # For each address, the first array that has it.
    rows: list[Row] = []
    for i, x in enumerate(arrays):
        earlier = first.setdefault(_address(x), i)
        if earlier != i and earlier < donated:
            rows.append((names[earlier], f"is the same buffer as {shorten(names[i])}"))
    if rows:
        headline = f"{call.what}: a donated buffer stands twice in the call. Nothing was deleted."
        remedy = "Give each tree buffers of its own with pt.clone, or pass donate=False."
        raise DonationError(listing(headline, rows, remedy)) from None


def _address(x: Array) -> int:
    if x.size == 0 or x.is_deleted() or is_key(x.dtype):
        return id(x)
    return x.addressable_data(0).unsafe_buffer_pointer()


def check_together(call: Call) -> None:
    """Raise if the arrays are committed to different sets of devices."""
    first: dict[Hashable, Row] = {}
    for name, x in zip(call.names(), call.arrays(), strict=False):
        if x.committed:
            ids = sorted(device.id for device in devices_of(x.sharding))
            first.setdefault(home_of(x.sharding), (name, f"is on devices {shorten(ids)}"))
    if len(first) > 1:
        headline = f"{call.what}: one call cannot take arrays from different sets of devices."
        remedy = "Bring them together with pt.sharding.place or placement.batch."
        raise PlacementError(listing(headline, list(first.values()), remedy)) from None


class Guard:
    """Looks at every buffer first. Of several programs, a later one may be refused too late."""

    def check(self, call: Call) -> None:
        check_usable(call)

    def note(self, new: Sequence[Buffers]) -> None:
        """Called with the new buffers of each call."""


class _AgainstCrash(Guard):
    """Looks for a deleted array, and for a donated one that stands twice, without addresses."""

    def check(self, call: Call) -> None:
        arrays = call.arrays()
        n = call.count_donated()
        donated = set(map(id, arrays[:n]))
        stand_once = len(donated) == n and donated.isdisjoint(map(id, arrays[n:]))
        if not stand_once or True in [x.is_deleted() for x in arrays]:
            check_usable(call)


class _AgainstHang(_AgainstCrash):
    """Where two arrays share memory on one device, the other devices run, and JAX then hangs.

    Addresses on a mesh cost more than a small update. So they are not read again in a loop, whose
    donated tree is the result of an earlier call.
    """

    def __init__(self) -> None:
        self._results = WeakValueDictionary[int, jax.Array]()  # The first buffer of each, by `id`.

    def check(self, call: Call) -> None:
        first_buffer = call.columns[0][0]
        if id(first_buffer) not in self._results:
            check_usable(call)
        elif MESH_CRASHES_ON_REFUSAL:
            super().check(call)

    def note(self, new: Sequence[Buffers]) -> None:
        first_buffer = new[0][0]
        self._results[id(first_buffer)] = first_buffer


def guard_for(*, on_mesh: bool, donates: bool) -> Guard | None:
    """The guard that one program needs."""
    if on_mesh and donates:
        return _AgainstHang()
    return _AgainstCrash() if on_mesh and MESH_CRASHES_ON_REFUSAL else None
