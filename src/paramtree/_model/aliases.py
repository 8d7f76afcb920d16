"""Which outputs of a trace are only its inputs again, handed through or copied."""

from typing import Any

from jax.extend.core import Literal

from paramtree._base.tracing import jaxprs_in_params


def find_aliases(jaxpr: Any) -> list[Any]:
    """For each output the variable that it is, also through `jit`, `checkpoint`, `scan`, `cond`."""
    aliases: dict[Any, Any] = {}

    def first(atom: Any) -> Any:
        return atom if isinstance(atom, Literal) else aliases.get(atom, atom)

    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "copy":
            aliases[eqn.outvars[0]] = first(eqn.invars[0])
        bodies = [j for j in jaxprs_in_params(eqn.params) if len(j.outvars) == len(eqn.outvars)]
        for var, (n, *others) in zip(
            eqn.outvars, zip(*map(_forwarded, bodies), strict=True), strict=False
        ):
            is_operand = n is not None and -n <= len(eqn.invars) and all(m == n for m in others)
            if is_operand and eqn.invars[n].aval.shape == var.aval.shape:
                aliases[var] = first(eqn.invars[n])
    return list(map(first, jaxpr.outvars))


def _forwarded(body: Any) -> list[int | None]:
    """For each output the input that it is. They count from the end, as operands do."""
    inputs = {id(var): n - len(body.invars) for n, var in enumerate(body.invars)}
    return [inputs.get(id(var)) for var in find_aliases(body)]
