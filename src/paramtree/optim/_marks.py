"""What `Optimizer` can know of a transformation that this package made."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import optax


@dataclass(frozen=True)
class Marks:
    elementwise: bool = False  # It gives the same values however elements are grouped into leaves.
    settings: Mapping[str, Any] = field(default_factory=dict)  # Its numbers and schedules.
    tunable: bool = False

    @property
    def is_ours(self) -> bool:
        """Whether it runs no code of the user's on the tree, and so takes no keywords."""
        return self.elementwise and bool(self.settings)

    @property
    def has_schedule(self) -> bool:
        return any(map(callable, self.settings.values()))


class _Marked(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    _marks = Marks()


def marked(tx: Any, marks: Marks) -> optax.GradientTransformationExtraArgs:
    """`tx`, whose `update` takes any keyword, with `marks`."""
    result = _Marked(tx.init, tx.update)
    result._marks = marks
    return result


def marks_of(tx: Any) -> Marks:
    return tx._marks if isinstance(tx, _Marked) else _Marked._marks
