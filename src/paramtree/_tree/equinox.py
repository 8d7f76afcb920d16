"""All that the library knows of Equinox's trees. It never imports Equinox."""

import itertools
import sys

import jax


def is_equinox_module(node: object) -> bool:
    return isinstance(node, getattr(sys.modules.get("equinox"), "Module", ()))


def is_equinox_state(node: object) -> bool:
    """Whether `node` is an `eqx.nn.State`, or a `StateIndex` with its first value."""
    nn = sys.modules.get("equinox.nn")
    return isinstance(node, (getattr(nn, "State", ()), getattr(nn, "StateIndex", ())))


def is_used_up(node: object) -> bool:
    """Whether `node` refuses to be read, as an `eqx.nn.State` does once it has a successor."""
    # JAX visits `node` first. It stops at all that it visits later, so only `node` is opened.
    visits = itertools.count()
    try:
        jax.tree.leaves(node, is_leaf=lambda _: next(visits) > 0)
    except ValueError:
        return True
    return False
