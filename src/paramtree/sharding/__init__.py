"""Sharding trees over devices, on JAX's own `Mesh` and `NamedSharding`."""

from paramtree.sharding._devices import devices
from paramtree.sharding._parallel_cast import parallel_cast
from paramtree.sharding._placement import Placement, place
from paramtree.sharding._rules import Rule, broadcast, fsdp, split

__all__ = ["Placement", "Rule", "broadcast", "devices", "fsdp", "parallel_cast", "place", "split"]
