"""Quick looks at the buffers of a call, for where JAX's own refusal would do harm.

Elsewhere JAX refuses a bad call before it deletes anything, so the cause is sought only then.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

from paramtree._base.shardings import MESH_CRASHES_ON_REFUSAL
from paramtree._exec.checks import Call, check_usable
from paramtree._layout.layout import Buffers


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
