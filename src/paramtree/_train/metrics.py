"""What a step reports about itself."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax.numpy as jnp

from paramtree._base.arrays import Array
from paramtree._base.norms import norm
from paramtree._exec.regroup import regroup
from paramtree._layout.layout import Layout
from paramtree._train.step import Report
from paramtree._tree.params import Params, params_of

Metrics: TypeAlias = bool | Callable[[Params, Params], Any]


def compute_metrics(metrics: Metrics, trained: Layout, done: Report, scale: Array | None) -> Any:
    if metrics is False:
        return None
    changes, is_kept = tuple(done.changes()), done.is_kept
    if is_kept is not None:
        changes = tuple(jnp.where(is_kept, x, 0) for x in changes)
    if callable(metrics):
        leaves = trained.unpacked()
        pair = (done.gradient, changes)
        return metrics(*(params_of(leaves, regroup(leaves, (trained, side))) for side in pair))
    return {
        "grad_norm": norm(done.gradient),
        "update_norm": norm(changes),
        "skipped": jnp.zeros((), bool) if is_kept is None else ~is_kept,
    } | ({} if scale is None else {"loss_scale": scale})
