"""Naming devices by process and index."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from paramtree._base.errors import PlacementError
from paramtree._base.messages import shorten

_SPEC = re.compile(r"\s*([0-9]{1,9}):([0-9]{1,9})(?:-([0-9]{1,9}))?\s*")


class _Span(NamedTuple):
    """The devices `first` to `last` of one process."""

    process: int
    first: int
    last: int


def devices(kind: str | None = None, spec: str | Sequence[str] | None = None) -> list[Any]:
    """The devices of one kind, from all processes.

    Args:
        kind: `"cpu"`, `"gpu"` or `"tpu"`. By default, the kind that JAX prefers.
        spec: `"0:0-3"` is devices 0 to 3 of process 0, and `"0:1"` is one device. A list is the
            union, in its order. By default, all devices.
    """
    try:
        found = jax.devices(kind)
    except RuntimeError:
        kinds = sorted({"cpu", jax.default_backend()})
        raise PlacementError(
            f"devices: there is no device of kind '{shorten(kind)}'. Available: {', '.join(kinds)}."
        ) from None
    if spec is None:
        return list(found)
    by_process: dict[int, list[object]] = {}
    for device in found:
        by_process.setdefault(device.process_index, []).append(device)
    ranges = ", ".join(f"'{process}:0-{len(local) - 1}'" for process, local in by_process.items())
    available = f"Available {found[0].platform} devices: {shorten(ranges, 300)}."
    # An empty list is one malformed text, and not a choice of no devices.
    is_list = isinstance(spec, (list, tuple)) and len(spec) > 0
    texts: Sequence[object] = spec if is_list else [spec]
    chosen = []
    for text in texts:
        span = _parse(text)
        if span is None:
            raise PlacementError(
                f"devices: '{shorten(text)}' is malformed. Write 'process:device', or "
                f"'process:first-last' with first <= last. {available}"
            )
        local = by_process.get(span.process, [])
        if span.last >= len(local):
            raise PlacementError(
                f"devices: '{shorten(text)}' names a device that is not there. {available}"
            )
        chosen += local[span.first : span.last + 1]
    return list(dict.fromkeys(chosen))


def _parse(text: object) -> _Span | None:
    """The devices that `text` names, or `None` if it is malformed."""
    parts = _SPEC.fullmatch(text) if isinstance(text, str) else None
    if parts is None:
        return None
    process, first, last = parts.groups()
    span = _Span(int(process), int(first), int(last or first))
    return span if span.first <= span.last else None
