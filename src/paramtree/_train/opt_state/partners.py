"""Which links of an old optimizer state hold the same kind of thing as a link of a new one."""

from functools import cache

from paramtree._base.errors import StructureError
from paramtree._base.messages import shorten, some
from paramtree._base.paths import segments
from paramtree._train.opt_state.sources import WHAT
from paramtree._tree.optax_state import AGE, BY_LABEL, WRAPPED
from paramtree._tree.state_table import RULES, Link, StateTable

# These fields do not rescale what passes through. The second is that of `optax.zero_nans`.
_NO_SCALES = frozenset({AGE, "found_nan"})
_NEST_IT = (
    "Nest it so that it shows: first in a chain with the rate, as in optax.chain(clip, "
    "optax.sgd(rate, momentum)), or last of all."
)
_MOVE_OVER = (
    " To bring a state into the nested form, use jax.tree.unflatten(jax.tree.structure("
    "nested.init(state.params)), jax.tree.leaves(state))."
)
_LOAD_WHOLE = (
    "This file does not show where a chain ends. Load it with like= a state of the optimizer that "
    "saved it, and carry that."
)


def partners_of(link: Link, new: StateTable, old: StateTable) -> dict[str, Link]:
    """For the parameters of `link` in `new`, their links in `old`. Repeats pair in order."""

    @cache
    def is_alike(other: Link, table: StateTable) -> bool:
        return _is_alike(link, new, other, table)

    found = {}
    for parameter in link.by_parameter:
        ours = [other for other in new.links_with(parameter) if is_alike(other, new)]
        theirs = [other for other in old.links_with(parameter) if is_alike(other, old)]
        if len(ours) == len(theirs):
            found[parameter] = theirs[ours.index(link)]
        elif theirs:
            raise StructureError(
                f"{WHAT}: '{shorten(parameter)}' has {len(theirs)} of {some(sorted(link.fields))} "
                f"in carry and {len(ours)} in this optimizer, so it is not known which is which.\n"
                "Keep their number, or leave carry= out and start afresh."
            )
    return found


def _is_alike(link: Link, new: StateTable, other: Link, table: StateTable) -> bool:
    """Whether `other` in `table` holds what `link` in `new` does. They share a parameter."""
    if link.names != other.names:
        return False
    if link.fields != {"trace"}:
        return True
    # A trace sums whatever reaches it. That may be gradients, or steps, which have been rescaled or
    # multiplied by the rate and its sign. So the links before it have to agree too.
    if _fields_before(link, new) != _fields_before(other, table):
        return False
    ours = _includes_rate(link, new)
    theirs = _includes_rate(other, table)
    if table is not new:
        if ours is None:
            raise _unknown_momentum(link, "this optimizer", _NEST_IT)
        if theirs is None:
            remedy = _NEST_IT + _MOVE_OVER if table.shows_empty_states else _LOAD_WHOLE
            raise _unknown_momentum(other, "carry", remedy)
    return ours == theirs


def _unknown_momentum(link: Link, side: str, remedy: str) -> StructureError:
    return StructureError(
        f"{WHAT}: nothing shows whether the momentum at '{shorten(link.prefix)}' in {side} sums "
        f"gradients, or steps, which have the other sign.\n{remedy}"
    )


def _includes_rate(link: Link, table: StateTable) -> bool | None:
    """Whether the rate came before `link`, or `None` if that is not known.

    A constant rate leaves no trace in a state. It came before the last link of a whole rule, and it
    comes after the first link of a chain.
    """
    chains = _chains_around(link)
    places = list(chains.values())
    is_last = table.shows_empty_states and all(
        place.isdigit() and f"{chain}/{int(place) + 1}" not in table.places
        for chain, place in chains.items()
    )
    if is_last and any(place != "0" for place in places):
        return True
    is_first = not places or places[-1] == "0"
    return False if is_first else None


def _chains_around(link: Link) -> dict[str, str]:
    """By the path of each chain around `link`, outermost first, its number or name in that."""
    names = segments(link.prefix)
    within_rule = range(len(segments(RULES)) + 1, len(names))
    in_chains = (i for i in within_rule if names[i] not in WRAPPED and names[i - 1] != BY_LABEL)
    return {"/".join(names[:i]): names[i] for i in in_chains}


def _fields_before(link: Link, table: StateTable) -> set[str]:
    """The fields of the links that have rescaled what `link` gets."""
    sharing = {other for parameter in link.by_parameter for other in table.links_with(parameter)}
    fields: set[str] = set()
    for other in sharing:
        only_wraps_it = link.prefix.startswith(f"{other.prefix}/")
        if other.position < link.position and not only_wraps_it:
            fields |= other.fields
    return fields - _NO_SCALES
