"""Which stages of an old optimizer state hold the same kind of thing as one of a new state."""

from paramtree._base.errors import StructureError
from paramtree._base.messages import shorten, some
from paramtree._base.paths import segments
from paramtree._base.states import NO_SCALES
from paramtree._train.charts import WHAT, Chart
from paramtree._train.stages import RULES, Stage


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
        return _position(stage) == _position(other)
    return includes_rate == _includes_rate(stage, new)


def _includes_rate(stage: Stage, chart: Chart) -> bool | None:
    """Whether `stage` ends a chain, so that the rate came before it. `None` is unknown."""
    for chain, place in _chains(stage):
        others = (path.rpartition("/") for path in chart.places)
        if any(a == chain and n.isdigit() and int(n) > place for a, _, n in others):
            return False
        if not chart.shows_empty_states:
            return None if place else False
        if place:
            return True
    return False


def _fields_before(stage: Stage, chart: Chart) -> set[str]:
    """The fields of the stages that have rescaled what `stage` gets."""
    earlier = [
        other
        for other in chart.stages[: chart.stages.index(stage)]
        if not other.own.keys().isdisjoint(stage.own)
        and not stage.prefix.startswith(f"{other.prefix}/")  # That one only wraps it.
    ]
    return {name for other in earlier for name in other.fields} - NO_SCALES


def _position(stage: Stage) -> int:
    """Its place in its innermost chain."""
    chains = _chains(stage)
    return chains[0][1] if chains else 0


def _chains(stage: Stage) -> list[tuple[str, int]]:
    """The path of each chain around `stage`, innermost first, and the position in it."""
    names = segments(stage.prefix)
    within_rule = range(len(segments(RULES)) + 1, len(names))
    return [("/".join(names[:i]), int(names[i])) for i in within_rule if names[i].isdigit()][::-1]
