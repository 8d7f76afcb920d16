"""Which inputs of a jaxpr each of its values is computed from."""

from collections.abc import Callable, Sequence

from jax.extend.core import Jaxpr, JaxprEqn, Literal

from paramtree._base.tracing import jaxprs_in_params
from paramtree._jaxpr.aliases import Atom

Origins = frozenset[int]  # The caller's numbers for the inputs that a value is computed from.
Visit = Callable[[JaxprEqn, Sequence[Origins]], None]


def find_origins(
    jaxpr: Jaxpr, inputs: Sequence[Origins], visit: Visit | None = None
) -> list[Origins]:
    """The origins of each output. `visit` sees each operation that has any, with its operands'."""
    # A body's inputs line up with the last operands of its call.
    origins = dict(zip(reversed(jaxpr.invars), reversed(inputs), strict=False))

    def origins_of(atom: Atom) -> Origins:
        return Origins() if isinstance(atom, Literal) else origins.get(atom, Origins())

    for eqn in jaxpr.eqns:
        operands = [origins_of(atom) for atom in eqn.invars]
        of_all_operands = Origins().union(*operands)
        if not of_all_operands:
            continue
        if visit is not None:
            visit(eqn, operands)
        bodies = [find_origins(body, operands, visit) for body in jaxprs_in_params(eqn.params)]
        # A body with other outputs than the operation has, such as a loop's condition, gives none.
        bodies = [outputs for outputs in bodies if len(outputs) == len(eqn.outvars)]
        for n, var in enumerate(eqn.outvars):
            if bodies:
                origins[var] = Origins().union(*(outputs[n] for outputs in bodies))
            else:
                origins[var] = of_all_operands
    return [origins_of(atom) for atom in jaxpr.outvars]
