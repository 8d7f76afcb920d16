"""Seeded runs of ours and of plain optax, to compare."""

import zlib

import jax
import numpy as np
import optax

import paramtree as pt
from tests.helpers import by_path


def gradient(tree, step):
    """It depends on the path, the shape and the step alone."""
    return {
        path: np.random.default_rng([zlib.crc32(path.encode()), step])
        .normal(size=x.shape)
        .astype(np.float32)
        for path, x in by_path(tree).items()
    }


def run(opt, state, steps, start=0):
    for i in range(start, start + steps):
        state = opt.step(state, gradient(state.params, i))
    return state


class Plain:
    """Plain optax on a dict of float32 arrays."""

    def __init__(self, tx, params):
        self.params = {path: np.asarray(x, np.float32) for path, x in by_path(params).items()}
        self.state = tx.init(self.params)

        @jax.jit
        def step(params, state, grads):
            updates, state = tx.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        self._step = step

    def run(self, steps, start=0):
        for i in range(start, start + steps):
            self.params, self.state = self._step(self.params, self.state, gradient(self.params, i))
        return self.params


def exact_values(state):
    """The float32 values behind 16-bit parameters."""
    lost = by_path(state.opt_state.residual or pt.Params())
    return {
        path: np.asarray(x, np.float32) + np.asarray(lost.get(path, 0), np.float32)
        for path, x in by_path(state.params).items()
    }
