"""Asking a transformation which parts of its state are keyed by the parameters."""

from functools import partial

import jax
import optax

from paramtree._base.dtypes import standard_promotion
from paramtree._tree.keys import Keys
from paramtree._tree.optax_state import OptaxState
from paramtree._tree.state_guesses import guess_fields
from paramtree._tree.structure import Structure
from paramtree.optim._transforms import Transform


def find_fields(tx: Transform, state: OptaxState, params: Structure) -> list[Keys]:
    """Find the keys of each field in `state`, which is one of `tx` for parameters like `params`."""
    try:
        with standard_promotion():
            is_field = optax.tree.map_params(
                partial(jax.eval_shape, tx.init),
                lambda field: True,
                state,
                transform_non_params=lambda other: False,
                is_leaf=lambda field: True,
            )
    except Exception:
        # optax asks by calling `init` on a placeholder, which one that reads its tree cannot take.
        return guess_fields(state, params)
    return [keys for keys, found in jax.tree.leaves_with_path(is_field) if found]
