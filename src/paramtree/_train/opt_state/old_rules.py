"""Which rule of a carried state has trained which parameter, as far as the state shows it."""

from collections import defaultdict
from collections.abc import Collection
from itertools import compress

from paramtree._layout.selectors import IS_TRAINABLE, resolve
from paramtree._train.opt_state.sources import WHAT, CarriedState


class OldRules:
    """The rules of a carried state that hold any array, by their numbers.

    A rule shows its parameters by its moments or by its label. Plain SGD has neither, and a
    schedule in a file of an early release has no label.

    Attributes:
        scheduled: Those with a schedule.
        without_moments: Those with some state, and none for any parameter.
    """

    def __init__(self, carried: CarriedState) -> None:
        table = carried.table
        with_links = {link.rule for link in table.links}
        self._parameters: dict[int, set[str]] = {}
        self._rules_of: dict[str, set[int]] = defaultdict(set)
        for rule in with_links | table.injected.keys():
            named = (link.by_parameter for link in table.links_of(rule))
            self._parameters[rule] = set(carried.labels.get(rule) or ()).union(*named)
            for parameter in self._parameters[rule]:
                self._rules_of[parameter].add(rule)
        self._unknown = {rule for rule, parameters in self._parameters.items() if not parameters}
        layout = carried.params.layout
        self._trainable = set(compress(layout.paths, resolve(layout, IS_TRAINABLE, WHAT)))
        self.scheduled = {link.rule for link in table.links if link.is_schedule}
        self.without_moments = with_links - {link.rule for link in table.links if link.has_moments}

    def parameters_of(self, rule: int) -> set[str]:
        """Those that `rule` is known to have trained. That is none if it does not show them."""
        return self._parameters[rule]

    def with_any(self, parameters: Collection[str]) -> set[int]:
        """The rules that are known to have trained any of `parameters`."""
        return {rule for parameter in parameters for rule in self._rules_of.get(parameter, ())}

    def possibly_with_any(self, parameters: Collection[str]) -> set[int]:
        """`with_any`, and the rules that show no parameters if one of these is in no other."""
        is_unaccounted = any(parameter not in self._rules_of for parameter in parameters)
        return self.with_any(parameters) | (self._unknown if is_unaccounted else set())

    def with_exactly(self, parameters: Collection[str]) -> set[int]:
        """The rules of just these. One that shows none counts if these are all that it can have."""
        wanted = set(parameters)
        found = {rule for rule in self.with_any(parameters) if self._parameters[rule] == wanted}
        return found | self._unknown if self._trainable <= wanted else found

    def trained_any(self, parameters: Collection[str]) -> bool:
        """Whether any of `parameters` is known to have been trained.

        An optimizer trains at least one leaf, so that also holds if they are all trainable ones.
        """
        return bool(self.with_any(parameters)) or self._trainable <= set(parameters)
