"""Whether `skip_nonfinite` lets a step stand."""

import operator
from collections.abc import Iterable
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp

from paramtree._base.axes import explicit_spec
from paramtree._base.dtypes import is_floating
from paramtree._base.norms import any_true
from paramtree._layout.layout import Buffers, Layout
from paramtree._tree.flatten import flatten
from paramtree._tree.optax_state import fields_of
from paramtree._tree.structure import Structure

# Buffers of one layout, before and after a step.
Change = tuple[Layout, Buffers, Buffers]


def state_changes(before: Any, after: Any, structure: Structure) -> list[Change]:
    """The state that is kept for each parameter. A line search's scalars may well be infinite."""
    old, new = (
        [flatten(field) for _, field in fields_of(state, structure)] for state in (before, after)
    )
    return [(a.layout, a.buffers, b.buffers) for a, b in zip(old, new, strict=True)]


def stays_finite(gradient: tuple[Layout, Buffers], changes: Iterable[Change]) -> Any:
    """Whether the gradient is finite, and so is each element that was finite before."""
    # Reductions are slow to run and to compile, so a parameter shares one with all its state.
    fine: dict[Any, Any] = {}
    for layout, old, new in [(gradient[0], (None,) * len(gradient[1]), gradient[1]), *changes]:
        for name, before, after in zip(layout.buffer_names, old, new, strict=True):
            for a, b in zip(_arrays(before), _arrays(after), strict=True):
                if b is not None and is_floating(b.dtype):
                    is_fine = jnp.isfinite(b) if a is None else jnp.isfinite(b) | ~jnp.isfinite(a)
                    key = (name, is_fine.shape, explicit_spec(is_fine))
                    fine[key] = fine[key] & is_fine if key in fine else is_fine
    return ~reduce(operator.or_, (any_true(~x) for x in fine.values()))


def _arrays(buffer: Any) -> list[Any]:
    """optax puts empty nodes and lists in the place of some leaves."""
    return list(jax.tree.leaves(buffer, is_leaf=lambda x: x is None))
