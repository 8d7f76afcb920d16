"""Whether code and values are inside a JAX transform."""

from collections.abc import Callable

import jax
from jax.extend.core import find_top_trace, get_opaque_trace_state

current_trace: Callable[[], object] = get_opaque_trace_state

with jax.core.eval_context():
    _NO_TRACE = find_top_trace(())


def tracing() -> bool:
    """Whether the caller runs inside any JAX transform."""
    return find_top_trace(()) is not _NO_TRACE


def is_tracer(x: object) -> bool:
    return isinstance(x, jax.core.Tracer)


def is_concrete(x: object) -> bool:
    """Whether `x` is a JAX array that lives on devices."""
    return isinstance(x, jax.Array) and not is_tracer(x)
