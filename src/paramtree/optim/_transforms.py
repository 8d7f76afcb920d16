"""What is known of an optax transformation."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import optax

from paramtree._base.errors import ArgumentTypeError
from paramtree._base.messages import shorten

Transform: TypeAlias = Any  # Anything with optax's `init` and `update`.


@dataclass(frozen=True)
class TransformInfo:
    """What `Optimizer` can know of a transformation that this package made."""

    elementwise: bool = False  # It gives the same values however elements are grouped into leaves.
    settings: Mapping[str, Any] = field(default_factory=dict)  # Its numbers and schedules.
    tunable: bool = False
    # For a wrapper: from a step's keywords to the transformation within, checked for those.
    unwrap: Callable[[Mapping[str, Any]], Transform] | None = None

    @property
    def is_ours(self) -> bool:
        """Whether it runs no code of the user's on the tree, and so takes no keywords."""
        return self.elementwise and bool(self.settings)

    @property
    def has_schedule(self) -> bool:
        return any(map(callable, self.settings.values()))


class _WithInfo(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    _info = TransformInfo()


def with_info(tx: Transform, info: TransformInfo) -> optax.GradientTransformationExtraArgs:
    """Attach `info` to `tx`, whose `update` takes any keyword."""
    result = _WithInfo(tx.init, tx.update)
    result._info = info
    return result


def info_of(tx: Transform) -> TransformInfo:
    return tx._info if isinstance(tx, _WithInfo) else _WithInfo._info


# Where the tree that a transformation is being shown stands in the whole one, for selectors.
shown_scope = ContextVar("paramtree scope", default="")


def check_transformation(tx: Any, what: str) -> None:
    if not (hasattr(tx, "init") and hasattr(tx, "update")):
        raise ArgumentTypeError(
            f"{what}: {shorten(repr(tx))} is no optax transformation. Make one with a call like "
            "pt.optim.adam(1e-3)."
        )
