"""Which stages of an old optimizer state hold the same kind of thing as one of a new state."""

from paramtree._base.errors import StructureError
from paramtree._base.messages import shorten, some
from paramtree._base.paths import segments
from paramtree._train.charts import WHAT, Chart
from paramtree._train.stages import AGE, RULES, Stage


def partners_of(stage: Stage, new: Chart, old: Chart) -> dict[str, Stage]:
    """For the parameters of `stage` in `new`, their stages in `old`. Repeats pair in order."""
    alike = [
        [other for other in chart.stages if _is_alike(stage, new, other, chart)]
        for chart in (new, old)
    ]
    found = {}
    for parameter in stage.own:
        ours, theirs = ([s for s in stages if parameter in s.own] for stages in alike)
        if len(ours) == len(theirs):
            found[parameter] = theirs[ours.index(stage)]
        elif theirs:
            raise StructureError(
                f"{WHAT}: '{shorten(parameter)}' has {len(theirs)} of {some(sorted(stage.fields))} "
                f"in carry and {len(ours)} in this optimizer, so it is not known which is which.\n"
                "Keep their number, or leave carry= out and start afresh."
            )
    return found


def _is_alike(stage: Stage, new: Chart, other: Stage, chart: Chart) -> bool:
    if other.is_opaque or stage.kind != other.kind:
        return False
    if stage.fields != {"trace"}:
        return True
    # A trace sums whatever reaches it: gradients, or steps that have the rate and its sign.
    if _fields_before(stage, new) != _fields_before(other, chart):
        return False
    if (includes_rate := _includes_rate(other, chart)) is None:
        return _place_in_chain(stage)[1] == _place_in_chain(other)[1]
    return includes_rate == _includes_rate(stage, new)


def _includes_rate(stage: Stage, chart: Chart) -> bool | None:
    """Whether `stage` ends a chain, so that the rate came before it. `None` is unknown."""
    chain, place = _place_in_chain(stage)
    others = (path.rpartition("/") for path in chart.places)
    if not place or any(a == chain and n.isdigit() and int(n) > place for a, _, n in others):
        return False
    return True if chart.shows_empty_states else None


def _fields_before(stage: Stage, chart: Chart) -> set[str]:
    """The fields that come earlier in its chain, and so have scaled what `stage` gets."""
    chain, earlier = _place_in_chain(stage)[0], chart.stages[: chart.stages.index(stage)]
    return {name for s in earlier if _place_in_chain(s)[0] == chain for name in s.fields} - {AGE}


def _place_in_chain(stage: Stage) -> tuple[str, int]:
    """The path of the innermost chain around `stage`, and its position there."""
    names = segments(stage.prefix)
    within_rule = range(len(segments(RULES)) + 1, len(names))
    i = max((i for i in within_rule if names[i].isdigit()), default=None)
    return (stage.prefix, 0) if i is None else ("/".join(names[:i]), int(names[i]))
