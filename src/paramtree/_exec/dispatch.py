"""Running work on buffers: one compiled call that keeps layouts and donates safely."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import lru_cache
from operator import attrgetter, methodcaller
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Sharding

from paramtree._base.axes import split_like
from paramtree._base.dtypes import cast, is_key, to_device
from paramtree._base.errors import DonationError, ParamtreeError, PlacementError
from paramtree._base.messages import Row, listing, shorten
from paramtree._base.shardings import (
    beside,
    home_of,
    nowhere_else,
    on_one_mesh,
    only_one_cpu,
    with_leading,
)
from paramtree._base.tracing import is_concrete, tracing
from paramtree._layout.layout import CACHE_SIZE, Buffers

T = TypeVar("T")

# Compile time grows faster than the number of leaves. Beyond MAX_LEAVES, work outside `jit` runs
# in chunks, and chunks of equal shapes share a program.
MAX_LEAVES = 1024
CHUNK = 64

_sharding, _is_deleted = attrgetter("sharding"), methodcaller("is_deleted")


def chunks(items: Sequence[T], size: int = CHUNK) -> Iterator[Sequence[T]]:
    return (items[i : i + size] for i in range(0, len(items), size))


def on_device(names: Sequence[str], buffers: Sequence[Any]) -> Buffers:
    check_alive(names, buffers)
    return tuple(map(to_device, names, buffers))


def check_alive(names: Iterable[str], buffers: Sequence[Any]) -> None:
    """Call this before eager work: on a mesh, a donated buffer crashes a warm jit of JAX 0.10."""
    gone: list[Row] = [
        (name, "")
        for name, x in zip(names, buffers, strict=True)
        if is_concrete(x) and x.is_deleted()
    ]
    if gone:
        headline = "These leaves were deleted, most likely by a call that donates."
        remedy = "Go on with the tree that that call returned, or pt.clone a tree before donating."
        raise DonationError(listing(headline, gone, remedy)) from None


class Program:
    """A compiled `body(written, read, extra, static) -> (new written, anything)`.

    Each new buffer is laid out like the one that it replaces, and only those are donated. The body
    checks shapes and dtypes while it is traced: before any donation, and at no cost on repeat.

    Args:
        what: The public function, for errors.
        body: The work. `static` is hashable and is not traced.
        names: A name for each written buffer and then for each read one.
        leaves: Give the number of leaves that the body handles one by one, if it is built from
            `regroup` and `each` and takes `donate=`. It then runs step by step where one program
            will not do: for very many leaves, and for buffers on different devices.
        template: The written buffers only describe the result, so on one device they are not sent.
    """

    def __init__(
        self,
        what: str,
        body: Callable[..., Any],
        names: Sequence[str],
        leaves: int | None = None,
        template: bool = False,
    ) -> None:
        self._what, self._body, self._names, self._leaves = what, body, names, leaves
        self._chunked = leaves is not None and leaves > MAX_LEAVES
        self._jit = lru_cache(8)(
            lambda donate, out: jax.jit(
                body,
                static_argnums=3,
                donate_argnums=0 if donate else (),
                out_shardings=(out, None),
                # `copy` never reads the buffers that it is donated, or that give it a device.
                # Not for users' code: with this, JAX 0.12 holds on to what a function closes over.
                keep_unused=leaves is not None and not (template and only_one_cpu()),
            )
        )
        self._last: tuple[Any, Callable[..., Any]] = (None, body)

    def __call__(
        self,
        written: Buffers,
        read: Buffers,
        extra: Any,
        static: Hashable,
        donate: bool,
        foreign: bool,
    ) -> Any:
        """Run the body. `foreign` means that some tree is not ours, and may hold NumPy arrays."""
        key: tuple[Any, ...] | None
        try:
            if not foreign and not self._chunked and nowhere_else(written or read):
                key = (donate,)
            elif tracing():
                key = None
            else:
                # Shardings are the same objects from call to call, so comparing them is cheap.
                key = (donate, *map(_sharding, written + read))
        except AttributeError:
            key = None
        if key is None:
            written, read = self._on_device(written, read)
            if tracing():
                return self._jit(False, None)(written, read, extra, static)
            key = (donate, *map(_sharding, written + read))
        last, route = self._last
        try:
            if key != last:
                route = self._route(*self._on_device(written, read), extra, donate)
                self._last = (key, route)
            return route(written, read, extra, static)
        except (ValueError, RuntimeError) as error:
            # JAX refuses a bad call before it deletes anything; only then is the cause sought.
            if isinstance(error, ParamtreeError):
                raise
            if "delet" in str(error):
                check_alive(*self._named(written, read, extra))
            if donate and "donat" in str(error):
                self._check_distinct(*self._named(written, read, extra), len(written), _address)
            if "incompatible devices" in str(error):
                self._refuse_devices(written, read, extra)
            raise

    def _named(self, written: Buffers, read: Buffers, extra: Any) -> tuple[list[str], Buffers]:
        others = [x for x in jax.tree.leaves(extra) if isinstance(x, jax.Array)]
        return [*self._names, *["another argument"] * len(others)], (*written, *read, *others)

    def _refuse_devices(self, written: Buffers, read: Buffers, extra: Any) -> None:
        first: dict[Any, Row] = {}
        for name, x in zip(*self._named(written, read, extra), strict=True):
            if getattr(x, "committed", False):
                ids = sorted(device.id for device in x.sharding.device_set)
                first.setdefault(home_of(x.sharding), (name, f"is on devices {shorten(ids)}"))
        if len(first) > 1:
            headline = f"{self._what}: one call cannot take arrays from different sets of devices."
            remedy = "Bring them together with pt.sharding.place or placement.batch."
            raise PlacementError(listing(headline, list(first.values()), remedy)) from None

    def _on_device(self, written: Buffers, read: Buffers) -> tuple[Buffers, Buffers]:
        both = on_device(self._names, written + read)
        return both[: len(written)], both[len(written) :]

    def _route(self, written: Buffers, read: Buffers, extra: Any, donate: bool) -> Any:
        homes = [home_of(x.sharding) for x in written + read]
        out = on_one_mesh([x.sharding for x in written])
        compiled = self._jit(donate, out)
        on_mesh = on_one_mesh([x.sharding for x in written + read]) is not None
        strangers = [i for i, h in enumerate(homes[len(written) :]) if h != homes[0]]
        can_step = self._leaves is not None
        must_step = can_step and (self._chunked or len(set(homes[: len(written)])) > 1)
        if not must_step and not on_mesh and (not can_step or jax.device_count() == 1):
            return compiled
        if donate:
            self._check_distinct(*self._named(written, read, extra), len(written), _address)

        def route(written: Buffers, read: Buffers, extra: Any, static: Hashable) -> Any:
            stepwise = must_step or (can_step and any(read[i].committed for i in strangers))
            if stepwise or on_mesh:
                # Here a refusal comes too late: earlier steps or other devices have already run,
                # and JAX 0.10 can crash.
                names, arrays = self._named(written, read, extra)
                if any(map(_is_deleted, arrays)):
                    check_alive(names, arrays)
                if donate:
                    self._check_distinct(names, arrays, len(written), _address if stepwise else id)
            if stepwise:
                return self._body(written, read, extra, static, donate=donate)
            if can_step and written:
                extra = tuple([beside(x, written[0].sharding) for x in extra])
            return compiled(written, read, extra, static)

        return route

    def _check_distinct(
        self, names: list[str], arrays: Buffers, n: int, identify: Callable[[Any], Any]
    ) -> None:
        """Raise if one of the first `n` arrays, which are donated, stands twice."""
        keys = list(map(identify, arrays))
        donated = set(keys[:n])
        if len(donated) == n and donated.isdisjoint(keys[n:]):
            return
        first: dict[Any, int] = {}
        rows: list[Row] = [
            (names[first[key]], f"is the same buffer as {shorten(names[i])}")
            for i, key in enumerate(keys)
            if key in donated and first.setdefault(key, i) != i
        ]
        headline = f"{self._what}: a donated buffer stands twice in the call. Nothing was deleted."
        remedy = "Give each tree buffers of its own with pt.clone, or pass donate=False."
        raise DonationError(listing(headline, rows, remedy)) from None


def resident(scalar: Any) -> Any:
    """A host scalar, or its copy on the device once it keeps coming back.

    Sending a scalar along costs a tenth of a small update, and a `device_put` a whole one.
    """
    uses = _uses(scalar, jax.enable_x64.value)
    if len(uses) < 3 and not tracing():
        copy = jax.device_put(scalar) if len(uses) == 2 and jax.device_count() == 1 else None
        uses.append(scalar if copy is None or copy.committed else copy)
    return uses[-1] if uses else scalar


@lru_cache(16, typed=True)
def _uses(scalar: Any, x64: bool) -> list[Any]:
    return []


def _address(x: Any) -> Any:
    """Equal for arrays that share memory, as `device_put` can make them."""
    if not is_concrete(x) or x.size == 0 or x.is_deleted() or is_key(x.dtype):
        return id(x)
    return x.addressable_data(0).unsafe_buffer_pointer()


def each(
    op: Callable[..., Any],
    modes: Sequence[Hashable],
    old: Sequence[Any],
    new: Sequence[Any],
    extra: tuple[Any, ...] = (),
    *,
    donate: bool = False,
    lead: int = 0,
) -> Buffers:
    """`op(mode, old, new, position, *extra)` for each buffer, laid out like `old`.

    The results are new buffers, with `lead` more leading axes than `old`. Outside a trace this
    runs one program for each set of devices and each chunk, and moves `new` where it is needed.
    """
    if tracing():
        return _apply(op, modes, old, new, range(len(old)), extra)
    by_home: dict[Any, list[int]] = {}
    for i, x in enumerate(old):
        by_home.setdefault(home_of(x.sharding), []).append(i)
    results: list[Any] = [None] * len(old)
    for home, members in by_home.items():
        near = tuple(beside(x, old[members[0]].sharding) for x in extra)
        for chunk in chunks(members, CHUNK if len(old) > MAX_LEAVES else MAX_LEAVES):
            out = on_one_mesh([with_leading(old[i].sharding, lead) for i in chunk])
            moved = [
                new[i]
                if home_of(new[i].sharding) == home
                else jax.device_put(new[i], old[i].sharding)
                for i in chunk
            ]
            program = _each_program(op, tuple(modes[i] for i in chunk), out, donate)
            done = program([old[i] for i in chunk], moved, np.array(chunk, np.uint32), near)
            for i, result in zip(chunk, done, strict=True):
                results[i] = result
    return tuple(results)


def _apply(op: Any, modes: Any, old: Any, new: Any, positions: Any, extra: Any) -> Buffers:
    return tuple(
        op(mode, old[i], split_like(new[i], old[i]), positions[i], *extra)
        for i, mode in enumerate(modes)
    )


@lru_cache(CACHE_SIZE)
def _each_program(
    op: Callable[..., Any], modes: tuple[Any, ...], out: tuple[Sharding, ...] | None, donate: bool
) -> Any:
    def run(*args: Any) -> Buffers:
        return _apply(op, modes, *args)

    return jax.jit(run, donate_argnums=0 if donate else (), out_shardings=out, keep_unused=True)


def fresh(buffers: Sequence[Any], dtypes: Sequence[Any] | None = None) -> Buffers:
    """New buffers with the values and layouts of `buffers`."""
    return each(_copy_as, dtypes or [None] * len(buffers), buffers, buffers)


def _copy_as(dtype: Any, old: Any, new: Any, position: Any) -> Any:
    return cast(old, old.dtype if dtype is None else dtype).copy()
