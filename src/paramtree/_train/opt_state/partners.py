"""Which stages of an old optimizer state hold the same kind of thing as one of a new state."""

from paramtree._base.errors import StructureError
from paramtree._base.messages import shorten, some
from paramtree._base.paths import segments
from paramtree._train.opt_state.paths import RULES, WHAT, Stage, StateIndex
from paramtree._tree.optax_state import BY_LABEL, NO_SCALES, WRAPPED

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


def partners_of(stage: Stage, new: StateIndex, old: StateIndex) -> dict[str, Stage]:
    """For the parameters of `stage` in `new`, their stages in `old`. Repeats pair in order."""
    alike = [
        [other for other in index.stages if _is_alike(stage, new, other, index)]
        for index in (new, old)
    ]
    found = {}
    for parameter in stage.by_parameter:
        ours, theirs = ([s for s in stages if parameter in s.by_parameter] for stages in alike)
        if len(ours) == len(theirs):
            found[parameter] = theirs[ours.index(stage)]
        elif theirs:
            raise StructureError(
                f"{WHAT}: '{shorten(parameter)}' has {len(theirs)} of {some(sorted(stage.fields))} "
                f"in carry and {len(ours)} in this optimizer, so it is not known which is which.\n"
                "Keep their number, or leave carry= out and start afresh."
            )
    return found


def _is_alike(stage: Stage, new: StateIndex, other: Stage, index: StateIndex) -> bool:
    if other.is_opaque or stage.kind != other.kind:
        return False
    if stage.fields != {"trace"}:
        return True
    # A trace sums whatever reaches it: gradients, or steps that have the rate and its sign.
    is_apart = other.by_parameter.keys().isdisjoint(stage.by_parameter)
    if is_apart or _fields_before(stage, new) != _fields_before(other, index):
        return False
    ours, theirs = _includes_rate(stage, new), _includes_rate(other, index)
    if index is not new and None in (ours, theirs):
        path, side = (stage.prefix, "this optimizer") if ours is None else (other.prefix, "carry")
        for_old = _NEST_IT + _MOVE_OVER if index.shows_empty_states else _LOAD_WHOLE
        raise StructureError(
            f"{WHAT}: nothing shows whether the momentum at '{shorten(path)}' in {side} sums "
            f"gradients, or steps, which have the other sign.\n"
            + (_NEST_IT if ours is None else for_old)
        )
    return ours == theirs


def _includes_rate(stage: Stage, index: StateIndex) -> bool | None:
    """Whether the rate came before `stage`. That is known only at either end of a chain."""
    places = _places(stage)
    is_last = index.shows_empty_states and all(
        place.isdigit() and f"{chain}/{int(place) + 1}" not in index.places
        for chain, place in places
    )
    if is_last and any(place != "0" for _, place in places):
        return True
    return False if not places or places[-1][1] == "0" else None


def _places(stage: Stage) -> list[tuple[str, str]]:
    """The path of each chain around `stage`, outermost first, and its number or name in that."""
    names = segments(stage.prefix)
    within_rule = range(len(segments(RULES)) + 1, len(names))
    in_chains = (i for i in within_rule if names[i] not in WRAPPED and names[i - 1] != BY_LABEL)
    return [("/".join(names[:i]), names[i]) for i in in_chains]


def _fields_before(stage: Stage, index: StateIndex) -> set[str]:
    """The fields of the stages that have rescaled what `stage` gets."""
    earlier = [
        other
        for other in index.stages[: index.stages.index(stage)]
        if not other.by_parameter.keys().isdisjoint(stage.by_parameter)
        and not stage.prefix.startswith(f"{other.prefix}/")  # That one only wraps it.
    ]
    return {name for other in earlier for name in other.fields} - NO_SCALES
