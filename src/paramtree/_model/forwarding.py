"""Which results of a traced function are its arguments, handed on unchanged."""

from typing import Any

from jax.extend.core import Literal

from paramtree._base.tracing import jaxprs_in_params


def forwarded(jaxpr: Any) -> list[int | None]:
    """For each output the input that it is, also through `jit`, `checkpoint`, `scan` and `cond`."""
    origins: dict[Any, int | None] = {var: n for n, var in enumerate(jaxpr.invars)}

    def origin(atom: Any) -> int | None:
        return None if isinstance(atom, Literal) else origins.get(atom)

    for eqn in jaxpr.eqns:
        bodies = [j for j in jaxprs_in_params(eqn.params) if len(j.outvars) == len(eqn.outvars)]
        # A body's inputs are the last of the operands, so they count from the end.
        found = [[n if n is None else n - len(j.invars) for n in forwarded(j)] for j in bodies]
        for var, (n, *others) in zip(eqn.outvars, zip(*found, strict=True), strict=False):
            if n is not None and -n <= len(eqn.invars) and all(other == n for other in others):
                same_shape = eqn.invars[n].aval.shape == var.aval.shape
                origins[var] = origin(eqn.invars[n]) if same_shape else None
    return list(map(origin, jaxpr.outvars))
