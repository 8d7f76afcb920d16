"""The short way for nested dicts: handing them to a compiled program as they are.

A job flattens each tree in Python, and reads each leaf's dtype and sharding. `Params` remembers all
that, but on a small dict it adds half to the time of a call. A jitted function checks structure and
dtypes in C++, and JAX's transfer guards refuse any leaf that is on the host or on another device.
So a call on dicts tries that first, and takes the way of a job only if it is refused.
"""

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from paramtree._base.arrays import Array, PyTree, device_put
from paramtree._base.axes import on_mesh
from paramtree._base.devices import jax_options
from paramtree._base.shardings import distinct
from paramtree._base.tracing import is_concrete, tracing
from paramtree._exec.program import HOST_SCALARS, Scalars
from paramtree._layout.layout import CACHE_SIZE
from paramtree._tree.flatten import TreeBuilder, flatten


class NeedsJob(Exception):
    """Ends the trace of a call that would not do under `jit` what it does outside."""


class DirectCall:
    """A function of two trees, compiled for the trees themselves.

    Args:
        fn: From `(written, source, scalars, static)` to the new `written`, all of whose leaves it
            replaces. It is traced, and may raise `NeedsJob`.
        keep_unused: As for `jax.jit`.
    """

    def __init__(
        self, fn: Callable[[PyTree, PyTree, Scalars, Any], PyTree], *, keep_unused: bool
    ) -> None:
        def run(written: PyTree, source: PyTree, scalars: Scalars, static: Hashable) -> PyTree:
            if not all(map(_is_plain, (written, source, scalars))):
                raise NeedsJob
            return fn(written, source, scalars, static)

        self._keeping = jax.jit(run, static_argnums=3, keep_unused=keep_unused)
        self._donating = jax.jit(run, static_argnums=3, keep_unused=keep_unused, donate_argnums=0)
        # By the top keys of the source, whether to try. A refusal is slow, so none is risked twice.
        self._is_worth_trying: dict[tuple[Hashable, ...], bool] = {}

    def __call__(
        self,
        written: PyTree,
        source: dict[str, PyTree],
        scalars: Scalars,
        static: Hashable,
        donate: bool,
    ) -> PyTree | None:
        """The new tree, or `None` if the call needs a job. Then nothing has been donated."""
        if tracing() or np.ndarray in map(type, scalars):
            return None
        keys = tuple(source)
        is_worth_trying = self._is_worth_trying.get(keys)
        if is_worth_trying is None:
            if len(self._is_worth_trying) >= CACHE_SIZE:
                self._is_worth_trying = {}
            is_worth_trying = self._is_worth_trying[keys] = _are_on_one_device(written, source)
        if not is_worth_trying:
            return None
        # The guards refuse a number from the host as they refuse a leaf.
        scalars = [_resident(x, jax_options()) if type(x) in HOST_SCALARS else x for x in scalars]
        program = self._donating if donate else self._keeping
        try:
            with (
                jax.transfer_guard_host_to_device("disallow"),
                jax.transfer_guard_device_to_device("disallow"),
            ):
                return program(written, source, scalars, static)
        except (NeedsJob, TypeError, ValueError, RuntimeError, OverflowError):
            # If the call itself is at fault, the job finds that too, and can name the path.
            self._is_worth_trying[keys] = False
            return None


def _is_plain(tree: PyTree) -> bool:
    """Whether the traced `tree` has only arrays, each in the memory of a single device."""
    flat = flatten(tree)
    if isinstance(flat.builder, TreeBuilder):
        info = flat.builder.info
        # `jit` hides that NNX variables are tied, and takes the keys 1 and True for the same.
        if info.settings or info.variables or info.has_odd_keys:
            return False
    in_memory = all(jax.typeof(x).memory_space == jax.memory.Space.Device for x in flat.buffers)
    return in_memory and not any(map(on_mesh, flat.buffers))


def _are_on_one_device(*trees: PyTree) -> bool:
    """The transfer guards would show this too, but only once the program has been compiled."""
    leaves = jax.tree.leaves(trees)
    return all(map(is_concrete, leaves)) and len(distinct([x.sharding for x in leaves])) == 1


@lru_cache(CACHE_SIZE, typed=True)
def _resident(number: object, options: Hashable) -> Array:
    """`number` on the default device. JAX's `options` only tell cache entries apart."""
    return device_put(number)
