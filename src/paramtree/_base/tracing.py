"""Whether code and values are inside a JAX transform, and what a traced operation holds."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, TypeGuard

import jax
import jax.extend.core

_core: Any = jax.core if jax.__version_info__ < (0, 10) else jax.extend.core
_find_top_trace = _core.find_top_trace
current_trace: Callable[[], object] = _core.get_opaque_trace_state
jaxprs_in_params: Callable[[Mapping[str, object]], Iterator[jax.extend.core.Jaxpr]] = (
    _core.jaxprs_in_params
)
with warnings.catch_warnings(action="ignore"):  # JAX 0.9 has it only under a deprecated name.
    in_trace: Callable[[object], AbstractContextManager[None]] = _core.set_current_trace

with jax.core.eval_context():
    _NO_TRACE = _find_top_trace(())


def innermost_trace() -> object:
    """What `in_trace` takes to go back to here, from within a later transform."""
    return _find_top_trace(())


def tracing() -> bool:
    """Whether the caller runs inside any JAX transform."""
    return _find_top_trace(()) is not _NO_TRACE


def is_tracer(x: object) -> TypeGuard[jax.Array]:
    return isinstance(x, jax.core.Tracer)


def is_concrete(x: object) -> TypeGuard[jax.Array]:
    """Whether `x` is a JAX array that lives on devices."""
    return isinstance(x, jax.Array) and not is_tracer(x)
