"""An optimizer's arguments, and what they mean for one tree."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import jax

from paramtree._base.arrays import Scalar
from paramtree._base.errors import StructureError
from paramtree._base.messages import some
from paramtree._base.paths import join
from paramtree._exec.regroup import Source
from paramtree._layout.layout import Buffers, Layout
from paramtree._layout.masks import Mask, union
from paramtree._layout.selectors import Selector
from paramtree._train.fields import find_fields
from paramtree._train.views import View
from paramtree._tree.keys import key_path
from paramtree._tree.optax_state import AnyOptState, OptaxState, Paths, labels_of
from paramtree._tree.state_table import (
    RULES,
    StateTable,
    flatten_opt_state,
    flatten_rule,
    places_in,
)
from paramtree._tree.structure import Structure
from paramtree._update.bounds import Bound, apply_bounds
from paramtree.optim._transforms import Transform, info_of

START_OVER = (
    "This state belongs to another optimizer or tree. After freezing, unfreezing, adding or "
    "casting leaves or changing rules, call opt.init again: opt.init(params, carry=state) keeps "
    "what still fits."
)
OLD_COUNT = "New moments under an old count can make Adam's steps over 6 times too large."
EXACT_WAYS = (
    "Give leaves that start at another time a rule of their own. Where the count is Adam's, "
    "pt.optim.adam(..., resettable=True) keeps one for each element instead. To accept the old "
    "count, pass keep_count=True."
)
# How many structures of parameters one optimizer keeps programs for.
TREES = 16


@dataclass(frozen=True, eq=False, kw_only=True)
class OptimizerArguments:
    """The arguments of an `Optimizer`, checked. Its docstring says what they mean."""

    within: Selector  # The leaves that the rules are about.
    selectors: tuple[Selector, ...]
    transforms: tuple[Transform | None, ...]
    clip_norm: Scalar | None
    bounded: tuple[Selector, ...]
    bounds: tuple[Bound, ...]
    skip_nonfinite: bool
    view: str | None
    loss_scale: bool
    conjugate: bool | None

    @property
    def may_drop(self) -> bool:
        """Whether a step may be dropped."""
        return self.skip_nonfinite or self.loss_scale

    @cached_property
    def shows_tree(self) -> bool:
        """Whether the type of the parameters' tree can matter to a transformation."""
        sees_leaves = any(tx is not None and not info_of(tx).elementwise for tx in self.transforms)
        return self.view == "tree" or (self.view is None and sees_leaves)


@dataclass(frozen=True, eq=False, kw_only=True)
class ResolvedRule:
    """A rule that trains some leaves, and what its transformation sees of them.

    Attributes:
        index: Its place in the rule table, and so in `OptState.rules`.
        tx: Its transformation.
        tree: The layout of all parameters.
        mask: Its own among them.
        layout: That of its own: in buffers if `tx` is elementwise, and else in leaves.
        view: The tree in which `tx` sees them.
        structure: As in `ResolvedRules`.
    """

    index: int
    tx: Transform
    tree: Layout
    mask: Mask
    layout: Layout
    view: View
    structure: Structure

    def __str__(self) -> str:
        return f"the rule of {some(self.layout.paths, 1)}"

    def field_paths(self, state: OptaxState) -> list[str]:
        """The paths of the fields in this rule's `state`."""
        found = find_fields(self.tx, state, self.structure)
        return [join(f"{RULES}/{self.index}", key_path(keys)) for keys in found]

    def state_table(self, state: OptaxState) -> StateTable:
        """The table of this rule's `state` alone."""
        types = flatten_rule(self.index, state).types_by_path()
        places = places_in({self.index: state})
        return StateTable(types, self.field_paths(state), self.tree.index, places)


@dataclass(frozen=True, eq=False, kw_only=True)
class ResolvedRules:
    """Which transformation and which bound each path of a tree gets.

    Attributes:
        arguments: Those of the optimizer.
        layout: That of the tree.
        structure: That of the tree if a transformation may see it, and else of `Params` like it.
        within: The leaves that the rules are about.
        settings: The Python floats that are not trained, even where `jit` has made them arrays.
        rules: Those that train any leaf. The others have no state.
        bound_masks: The leaves of each of `arguments.bounds`.
    """

    arguments: OptimizerArguments
    layout: Layout
    structure: Structure
    within: Mask
    settings: Paths
    rules: Sequence[ResolvedRule]
    bound_masks: Sequence[Mask]
    _tables: dict[Hashable, StateTable] = field(default_factory=dict, init=False)

    @cached_property
    def by_index(self) -> dict[int, ResolvedRule]:
        return {rule.index: rule for rule in self.rules}

    @cached_property
    def mask(self) -> Mask:
        """The trained leaves."""
        return union([rule.mask for rule in self.rules])

    @cached_property
    def trained(self) -> Layout:
        """The trained leaves, in buffers that belong to one rule each."""
        return self.layout.subset(*(rule.mask for rule in self.rules))

    @cached_property
    def is_ours(self) -> bool:
        """Whether every transformation is an optimizer from `pt.optim`."""
        return all(info_of(rule.tx).is_ours for rule in self.rules)

    @cached_property
    def has_immutable_state(self) -> bool:
        """Whether its state has no dict that a user could edit, as injected schedules have."""
        infos = (info_of(rule.tx) for rule in self.rules)
        return self.is_ours and not any(info.tunable and info.has_schedule for info in infos)

    def state_table(self, state: AnyOptState) -> StateTable:
        """What `state` holds. That is worked out once for its structure, shapes and dtypes."""
        flat = flatten_opt_state(state)
        key = (jax.tree.structure(state), flat.types())
        table = self._tables.get(key)
        if table is None:
            fields = [p for rule in self.rules for p in rule.field_paths(state.rules[rule.index])]
            places = places_in(dict(enumerate(state.rules)))
            if len(self._tables) >= TREES:
                self._tables.clear()
            table = StateTable(flat.types_by_path(), fields, self.layout.index, places)
            self._tables[key] = table
        return table

    def project(self, buffers: Buffers, *, functions: bool = True) -> Buffers:
        """Bring the `trained` buffers within their bounds. `functions` includes callable ones."""
        masks = []
        bounds = []
        for mask, bound in zip(self.bound_masks, self.arguments.bounds, strict=True):
            if functions or not callable(bound):
                masks.append(self.trained.paths_in(self.layout.subset(mask)))
                bounds.append(bound)
        return apply_bounds(Source(self.trained, buffers), masks, bounds)


def check_opt_state(resolved: ResolvedRules, state: object, what: str) -> None:
    """Raise if `state` was made for other rules. A rule's update checks the arrays themselves."""
    arguments = resolved.arguments
    if not isinstance(state, AnyOptState) or len(state.rules) != len(arguments.transforms):
        raise StructureError(f"{what}: opt_state does not fit the rules.\n{START_OVER}")
    if (state.loss_scale is not None) != arguments.loss_scale:
        raise StructureError(
            f"{what}: opt_state was made with loss_scale={not arguments.loss_scale}.\n{START_OVER}"
        )
    labels = labels_of(state.rules)
    for rule in resolved.rules:
        label = labels[rule.index]
        if label and label != rule.layout.paths:
            raise StructureError(
                f"{what}: the state of rule {rule.index} is for {some(label, 3)}, and the rule now "
                f"has {some(rule.layout.paths, 3)}.\n{START_OVER}"
            )
