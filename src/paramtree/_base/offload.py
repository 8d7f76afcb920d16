"""Offloaded arrays: they belong to a device, but stand in the host's memory."""

from typing import Any

import jax
from jax.sharding import Sharding

from paramtree._base.arrays import Array, PyTree
from paramtree._base.tracing import is_concrete, is_tracer

_OWN_MEMORY = "device"
# From 0.12.1 on, `device_put` on the CPU refuses an offloaded array that a program computed.
# A compiled move works there, but not under 0.9.
_PUT_REFUSES_OFFLOADED = jax.__version_info__ >= (0, 12, 1)


def is_offloaded(sharding: Sharding | None) -> bool:
    return sharding is not None and sharding.memory_kind not in (None, _OWN_MEMORY)


def not_offloaded(sharding: Sharding) -> Sharding:
    return sharding.with_memory_kind(_OWN_MEMORY) if is_offloaded(sharding) else sharding


def to_device_memory(tree: PyTree) -> Any:
    """The arrays of `tree` where arithmetic can combine them."""
    return jax.tree.map(_to_device_memory, tree)


def _to_device_memory(x: Any) -> Any:
    if is_tracer(x):
        return _to_space(x, jax.memory.Space.Device)
    if not (is_concrete(x) and is_offloaded(x.sharding)):
        return x
    if _PUT_REFUSES_OFFLOADED:
        return _bring_back(x)
    return jax.device_put(x, not_offloaded(x.sharding))


@jax.jit
def _bring_back(x: Array) -> Array:
    return _to_space(x, jax.memory.Space.Device)


def to_memory_of(x: Array, model: Array) -> Array:
    """Offload `x` if `model` is offloaded."""
    if is_tracer(x):
        return _to_space(x, jax.typeof(model).memory_space)
    if is_concrete(model) and is_offloaded(model.sharding):
        return jax.device_put(x, x.sharding.with_memory_kind(model.sharding.memory_kind))
    return x


def _to_space(x: Array, space: Any) -> Array:
    return x if jax.typeof(x).memory_space == space else jax.device_put(x, space)
