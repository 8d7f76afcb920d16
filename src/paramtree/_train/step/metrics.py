"""What a step reports about itself."""

from collections.abc import Callable
from typing import TypeAlias

import jax.numpy as jnp

from paramtree._base.arrays import Array, PyTree
from paramtree._base.norms import norm
from paramtree._exec.regroup import regroup
from paramtree._layout.layout import Layout
from paramtree._train.step.values import Report
from paramtree._tree.params import Params, params_of

Metrics: TypeAlias = bool | Callable[[Params, Params], PyTree]


def compute_metrics(
    metrics: Metrics, trained: Layout, report: Report, loss_scale: Array | None
) -> PyTree:
    """What `minimize(metrics=)` has asked for."""
    if metrics is False:
        return None
    changes = report.changes()
    skipped = jnp.zeros((), bool)
    if report.is_kept is not None:
        changes = tuple(jnp.where(report.is_kept, x, 0) for x in changes)
        skipped = ~report.is_kept
    if callable(metrics):
        leaves = trained.unpacked()
        grads = params_of(leaves, regroup(leaves, (trained, report.gradient)))
        updates = params_of(leaves, regroup(leaves, (trained, changes)))
        return metrics(grads, updates)
    found = {"grad_norm": norm(report.gradient), "update_norm": norm(changes), "skipped": skipped}
    if loss_scale is not None:
        found["loss_scale"] = loss_scale
    return found
