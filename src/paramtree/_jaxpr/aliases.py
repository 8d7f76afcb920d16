"""Which outputs of a trace are only its inputs again, handed through or copied."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from paramtree._base.arrays import shape_of
from paramtree._base.tracing import jaxprs_in_params

Atom: TypeAlias = Var | Literal  # An operand or an output in a jaxpr.


def find_aliases(jaxpr: Jaxpr) -> list[Atom]:
    """For each output, the earliest variable that is known to hold the same array.

    It follows copies, and values that pass unchanged through `jit`, `checkpoint`, `scan` or `cond`.
    """
    aliases: dict[Var, Atom] = {}

    def earliest(atom: Atom) -> Atom:
        return atom if isinstance(atom, Literal) else aliases.get(atom, atom)

    for eqn in jaxpr.eqns:
        for output, operand in _passed_through(eqn).items():
            aliases[output] = earliest(operand)
    return [earliest(atom) for atom in jaxpr.outvars]


def _passed_through(eqn: JaxprEqn) -> dict[Var, Atom]:
    """Those outputs of one operation that are one of its operands, each with that operand."""
    if eqn.primitive.name == "copy":
        return dict(zip(eqn.outvars, eqn.invars, strict=True))
    # A body with other outputs than the operation has, such as a loop's condition, gives none.
    bodies = [
        input_positions(body)
        for body in jaxprs_in_params(eqn.params)
        if len(body.outvars) == len(eqn.outvars)
    ]
    carried = carry_positions(eqn)
    found: dict[Var, Atom] = {}
    for n, output in enumerate(eqn.outvars):
        positions = {body[n] for body in bodies}
        if len(positions) != 1:  # There is no body, or the branches of a `cond` disagree.
            continue
        position = positions.pop()
        if position is None or -position > len(eqn.invars):
            continue
        if n < len(carried) and position != carried[n]:  # Each round puts another value there.
            continue
        operand = eqn.invars[position]
        # A `scan` that returns a constant at each step stacks it, and that is another array.
        if shape_of(operand.aval) == shape_of(output.aval):
            found[output] = operand
    return found


def input_positions(body: Jaxpr) -> list[int | None]:
    """For each output of `body`, the position of the input that it is, or `None`.

    Positions are negative, since a body's inputs line up with the last operands of its call.
    """
    count = len(body.invars)
    positions = {id(var): n - count for n, var in enumerate(body.invars)}  # A literal has no hash.
    return [positions.get(id(atom)) for atom in find_aliases(body)]


def carry_positions(eqn: JaxprEqn) -> range:
    """For each output of a loop that is carried, the position of its own input in the body."""
    if eqn.primitive.name == "while":
        return range(-len(eqn.outvars), 0)
    if eqn.primitive.name != "scan":
        return range(0)
    n_consts, n_carry = count_scan_operands(eqn.params)
    first = n_consts - len(eqn.invars)
    return range(first, first + n_carry)


def count_scan_operands(params: Mapping[str, Any]) -> tuple[int, int]:
    """The numbers of a scan's constants and of its carry, which newer versions of JAX group."""
    if "num_carry" in params:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)
