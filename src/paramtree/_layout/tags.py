"""The tags of leaves: our own, and those that a leaf gets by its dtype and its name."""

import re
from collections.abc import Iterable

from paramtree._base.dtypes import DType, is_floating
from paramtree._base.errors import ArgumentTypeError
from paramtree._base.messages import shorten

Tags = frozenset[str]

TRAINABLE = "trainable"
STATE = "state"
RNG = "rng"
REGULARIZABLE = "regularizable"
OUR_TAGS = (TRAINABLE, STATE, RNG, REGULARIZABLE)
# The tag of a stack of which only some layers were trainable.
PARTLY_FROZEN = "partly_frozen"

_TRAINED = Tags([TRAINABLE])
_STATISTIC = Tags([STATE])
_NO_TAGS = Tags()
# Where Linen, Haiku and PyTorch keep the statistics of batch norm. NNX adds "/value" to a name.
_STATISTICS = re.compile(r"(^|/)(batch_stats(/|$)|(mean|var)_ema/|running_(mean|var)(/value)?$)")


def is_optimizer_state(path: str) -> bool:
    """Whether `path` is below `opt_state`, as in both `TrainState`s and in `nnx.Optimizer`."""
    return "/opt_state/" in f"/{path}"


def as_state(tags: Tags) -> Tags:
    return (tags - {TRAINABLE}) | {STATE}


def default_tags(dtype: DType, path: str = "") -> Tags:
    """The tags of a leaf that comes without any."""
    if _STATISTICS.search(path) or is_optimizer_state(path):
        return _STATISTIC
    return _TRAINED if is_floating(dtype) else _NO_TAGS


def tag_set(tags: str | Iterable[str]) -> Tags:
    names = [tags] if isinstance(tags, str) else list(tags)
    if not all(isinstance(name, str) and name for name in names):
        raise ArgumentTypeError(f"A tag is a non-empty string, but got {shorten(repr(names))}.")
    return frozenset(names)
