"""What a step reports about itself."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax.numpy as jnp

from paramtree._base.norms import norm
from paramtree._exec.regroup import regroup
from paramtree._layout.layout import Layout
from paramtree._train.update import Stepped
from paramtree._tree.packed import params_of
from paramtree._tree.params import Params

Metrics: TypeAlias = bool | Callable[[Params, Params], Any]


def measured(metrics: Metrics, trained: Layout, update: Stepped, is_kept: Any) -> Any:
    """`is_kept` is whether `skip_nonfinite` let the step stand, or `None` where it is off."""
    if metrics is False:
        return None
    changes = update.changes()
    if is_kept is not None:
        changes = tuple(jnp.where(is_kept, x, 0) for x in changes)
    if callable(metrics):
        leaves = trained.unpacked()
        pair = (update.gradient, changes)
        return metrics(*(params_of(leaves, regroup(leaves, (trained, own))) for own in pair))
    return {
        "grad_norm": norm(update.gradient),
        "update_norm": norm(changes),
        "skipped": jnp.zeros((), bool) if is_kept is None else ~is_kept,
    }
