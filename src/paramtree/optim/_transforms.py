"""What is known of an optax transformation."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Protocol

import optax

from paramtree._base.arrays import Array, PyTree, Scalar
from paramtree._base.errors import ArgumentTypeError
from paramtree._base.messages import shorten
from paramtree._tree.optax_state import OptaxState

Keywords = Mapping[str, PyTree]  # Those of one step, such as `value=`.
Hyperparameter = Scalar | Callable[[Array], Scalar]  # A number, or a schedule of the step.


class Transform(Protocol):
    """Anything with optax's two functions, such as a NamedTuple or `optax.MultiSteps`."""

    @property
    def init(self) -> Callable[[PyTree], OptaxState]: ...
    @property
    def update(self) -> Callable[..., tuple[PyTree, OptaxState]]: ...


@dataclass(frozen=True)
class TransformInfo:
    """What `Optimizer` can know of a transformation that this package made.

    Attributes:
        elementwise: Whether it gives the same values however elements are grouped into leaves.
        hyperparams: Those of an optimizer from `pt.optim`, by name.
        tunable: Whether it keeps them in its state.
        unwrap: For a wrapper: gives the transformation within, checked for a step's keywords.
        mask: AdamW's, if that is a function of the tree.
    """

    elementwise: bool = False
    hyperparams: Mapping[str, Hyperparameter] = field(default_factory=dict)
    tunable: bool = False
    unwrap: Callable[[Keywords], Transform] | None = None
    mask: Callable[[PyTree], PyTree] | None = None

    @property
    def is_ours(self) -> bool:
        """Whether it runs no code of the user's on the tree, and so takes no keywords."""
        return self.elementwise and bool(self.hyperparams)

    @property
    def has_schedule(self) -> bool:
        return any(map(callable, self.hyperparams.values()))


class _WithInfo(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    _info = TransformInfo()


def with_info(tx: Transform, info: TransformInfo) -> optax.GradientTransformationExtraArgs:
    """Attach `info` to `tx`, whose `update` takes any keyword."""
    result = _WithInfo(tx.init, tx.update)
    result._info = info
    return result


def info_of(tx: Transform) -> TransformInfo:
    return tx._info if isinstance(tx, _WithInfo) else _WithInfo._info


# A transformation may be shown only one scope of the tree, such as Linen's `params`. A selector in
# its mask still names whole paths, so it needs to know that scope.
shown_scope = ContextVar("paramtree scope", default="")


def check_transformation(tx: object, what: str) -> None:
    if not (hasattr(tx, "init") and hasattr(tx, "update")):
        raise ArgumentTypeError(
            f"{what}: {shorten(repr(tx))} is no optax transformation. Make one with a call like "
            "pt.optim.adam(1e-3)."
        )
