"""Offloaded arrays: they belong to a device, but stand in the host's memory."""

from typing import TypeVar

import jax
from jax.sharding import Sharding

from paramtree._base.arrays import Array, device_put
from paramtree._base.tracing import is_concrete, is_tracer

T = TypeVar("T")

_OWN_MEMORY = "device"
# From 0.12.1 on, `device_put` on the CPU refuses an offloaded array that a program computed.
# A compiled move works there, but not under 0.9.
_PUT_REFUSES_OFFLOADED = jax.__version_info__ >= (0, 12, 1)


def is_offloaded(sharding: Sharding | None) -> bool:
    return sharding is not None and sharding.memory_kind not in (None, _OWN_MEMORY)


def not_offloaded(sharding: Sharding) -> Sharding:
    return sharding.with_memory_kind(_OWN_MEMORY) if is_offloaded(sharding) else sharding


def to_device_memory(tree: T) -> T:
    """The arrays of `tree` where arithmetic can combine them."""
    result: T = jax.tree.map(_to_device_memory, tree)
    return result


def _to_device_memory(x: object) -> object:
    if is_tracer(x):
        return _to_space(x, jax.memory.Space.Device)
    if not (is_concrete(x) and is_offloaded(x.sharding)):
        return x
    if _PUT_REFUSES_OFFLOADED:
        return _bring_back(x)
    return device_put(x, not_offloaded(x.sharding))


@jax.jit
def _bring_back(x: Array) -> Array:
    return _to_space(x, jax.memory.Space.Device)


def to_memory_of(x: Array, model: Array) -> Array:
    """Offload `x` if `model` is offloaded."""
    if is_tracer(x):
        return _to_space(x, jax.typeof(model).memory_space)
    if is_concrete(model) and is_offloaded(model.sharding):
        return device_put(x, x.sharding.with_memory_kind(str(model.sharding.memory_kind)))
    return x


def _to_space(x: Array, space: object) -> Array:
    return x if jax.typeof(x).memory_space == space else device_put(x, space)
