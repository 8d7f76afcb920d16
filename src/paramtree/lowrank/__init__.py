"""Low-rank changes to any model's weights, for LoRA and for evolution strategies."""

from paramtree.lowrank._adapt import adapt
from paramtree.lowrank._init import init
from paramtree.lowrank._merge import merge

__all__ = ["adapt", "init", "merge"]
