"""`Optimizer`: a rule table of optax transformations."""

from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any, Concatenate, Literal, ParamSpec, Protocol, Self, TypeVar, cast, overload

import jax
import optax
from jax.typing import ArrayLike

from paramtree._base.arrays import PyTree
from paramtree._base.errors import ArgumentError, ArgumentTypeError
from paramtree._base.mapped import AxisName
from paramtree._base.public import Public
from paramtree._base.tracing import is_tracer
from paramtree._base.unpicklable import Unpicklable
from paramtree._exec.overflow import check_overflow
from paramtree._layout.layout import CACHE_SIZE
from paramtree._layout.masks import Mask
from paramtree._layout.selectors import (
    IS_TRAINABLE,
    Where,
    match,
    require_floats,
    require_some,
    resolve,
    rule_table,
)
from paramtree._layout.tags import TRAINABLE
from paramtree._model.replicas import Replicas
from paramtree._model.result import Result
from paramtree._model.running import Model
from paramtree._train.init import StateInitializer
from paramtree._train.opt_state.carry import carry_over
from paramtree._train.opt_state.hyperparams import make_reader, read_hyperparams
from paramtree._train.opt_state.reset import read_mask, reset_job
from paramtree._train.opt_state.tune import tune_state
from paramtree._train.resolving import trained_within
from paramtree._train.rules import TREES, OptimizerArguments, ResolvedRules
from paramtree._train.settings import (
    check_no_floats_in_tuples,
    check_no_lost_settings,
    find_settings,
)
from paramtree._train.sparse.tables import select_tables
from paramtree._train.state import TrainState, check_one_state, flatten_state, unflatten_state
from paramtree._train.step.metrics import Metrics
from paramtree._train.step.microbatches import Split, Weight
from paramtree._train.step.minimize import LossStep, MinimizeArguments
from paramtree._train.stepping import Stepper, is_traced
from paramtree._tree import flax
from paramtree._tree.direct import DirectCall
from paramtree._tree.flatten import flatten, paths_in_fields
from paramtree._tree.node import is_node
from paramtree._tree.optax_state import OptaxState, settings_of
from paramtree._tree.params import Packed
from paramtree._tree.static_args import check_integers, split_static
from paramtree._tree.structure import structure_of
from paramtree._update.bounds import Bound, read_bounds
from paramtree.optim._transforms import check_transformation
from paramtree.sharding._placement import Placement, check_placement

P = ParamSpec("P")
T = TypeVar("T")
Aux = TypeVar("Aux", covariant=True)


class TrainStep(Protocol[P, Aux]):
    """What `minimize` gives. It takes the loss's arguments, with a state in place of the scope."""

    def __call__(
        self, state: TrainState[T], /, *args: P.args, **kw: P.kwargs
    ) -> tuple[TrainState[T], Result[jax.Array, Aux]]: ...


class Optimizer(Unpicklable, metaclass=Public):
    """Trains the trainable leaves within `where`. The others get no state and no decay.

    Transformations from `pt.optim` run on whole buffers. Any other sees each leaf, so it is right
    on a `Packed` too. For 16-bit parameters the state is float32 and keeps what rounding loses, so
    that small steps add up.

    Args:
        tx_or_rules: An optax transformation, or a rule table of them, in which `None` freezes. A
            leaf with no rule raises, and so does a rule that gets no leaf.
        where: The part of the tree that this optimizer looks at. It is needed where a dict beside
            `params` would be trained unnamed, since that may hold Linen's constants. It is also
            needed where a NamedTuple has a Python float, which is not trained.
        clip_norm: Scale the gradients of all that it trains down to this global norm.
        constraints: Rules for `pt.project`, applied to the trained leaves after each update.
        skip_nonfinite: Where a gradient is NaN or infinite, or a parameter, its optimizer state or
            a state variable would become so, drop that step's update and state writes. `step`
            still advances.
        view: What a transformation, its masks and its `value_fn` see. `None` is what plain optax
            would get: `nnx.state(model, nnx.Param)` for an NNX module, `variables["params"]` for
            Linen's variables with state beside them, and else the tree itself. `"tree"` is always
            the whole tree. Both have `optax.MaskedNode` outside the rule. `"params"` is a `Params`
            of the rule's leaves, and so is `None` for `Params`.
        loss_scale: For float16. `minimize` multiplies the loss by a scale, and divides the gradient
            by it. A gradient that is not finite halves the scale and drops the step, and 2,000
            good steps double it. It falls below 1 only while the loss is finite. `step` and
            `update` then raise.
        conjugate: For complex leaves, whether `step` and `update` are given JAX's gradient, which
            they must conjugate. Pass `False` for a direction of ascent. `minimize` needs neither.

    Examples:
        >>> opt = pt.Optimizer({"head": pt.optim.sgd(0.5), "**": None})
        >>> state = opt.init(pt.Params({"body/w": 1.0, "head/w": 1.0}))
        >>> state = opt.step(state, {"head/w": 1.0})
        >>> float(state.params["body/w"]), float(state.params["head/w"])
        (1.0, 0.5)
    """

    _why_not = (
        "it holds compiled programs, and optax's transformations are closures. Build it again "
        "where it is needed, and pickle or pt.save its TrainState, which has all that changes."
    )

    def __deepcopy__(self, memo: object) -> Self:
        return self.__copy__()  # Nothing in it changes.

    def __init__(
        self,
        tx_or_rules: optax.GradientTransformation
        | Mapping[Any, optax.GradientTransformation | None],
        *,
        where: "Where | None" = IS_TRAINABLE,
        clip_norm: float | None = None,
        constraints: Mapping[Any, Bound] | None = None,
        skip_nonfinite: bool = False,
        view: Literal["params", "tree"] | None = None,
        loss_scale: bool = False,
        conjugate: bool | None = None,
    ) -> None:
        if not isinstance(loss_scale, bool):
            raise ArgumentTypeError(
                f"Optimizer: loss_scale is True or False, not {loss_scale!r}. The scale adapts."
            )
        if view not in (None, "params", "tree"):
            raise ArgumentError(f'Optimizer: view is "params", "tree" or None, not {view!r}.')
        rules = tx_or_rules if isinstance(tx_or_rules, Mapping) else {"**": tx_or_rules}
        selectors, transforms = rule_table(rules, "Optimizer")
        for tx in transforms:
            if tx is not None:
                check_transformation(tx, "Optimizer")
        if clip_norm is not None and not is_tracer(clip_norm) and not 0 < clip_norm < float("inf"):
            raise ArgumentError(
                f"Optimizer: clip_norm must be above 0 and finite, or None, not {clip_norm}."
            )
        bounded, bounds = read_bounds({} if constraints is None else constraints, "Optimizer")
        arguments = OptimizerArguments(
            within=trained_within(where, selectors),
            selectors=selectors,
            transforms=transforms,
            clip_norm=clip_norm,
            bounded=bounded,
            bounds=bounds,
            skip_nonfinite=skip_nonfinite,
            view=view,
            loss_scale=loss_scale,
            conjugate=conjugate,
        )
        self._has_where = where is not IS_TRAINABLE
        # The rule that trains whatever the user has not named, if there is one.
        trains_the_rest = not self._has_where and rules.get("**") is not None
        self._catch_all = list(rules).index("**") if trains_the_rest else None
        # These caches do not refer to `self`, so an optimizer made inside a trace dies with it.
        self._stepper = Stepper(arguments)
        self._direct_step = DirectCall(self._stepper.direct_step, keep_unused=False)
        self._initializer = lru_cache(TREES)(StateInitializer)
        self._reset_job = lru_cache(CACHE_SIZE)(reset_job)
        self._reader = lru_cache(CACHE_SIZE)(make_reader)

    def init(
        self,
        params: T,
        *,
        placement: Placement | None = None,
        carry: PyTree = None,
        keep_count: bool = False,
    ) -> TrainState[T]:
        """A state that holds a copy of `params`.

        Args:
            params: Any pytree. Optimizer state is sharded like its parameter.
            placement: Shard the optimizer state alone by this, as if it were the parameters.
                Inside `jit` on Auto axes it is the only way to know a sharding.
            carry: An earlier `TrainState`, also one around a bare optax state, Flax's `TrainState`,
                an `nnx.Optimizer`, or what `pt.load` gives for any of them. Its `step` is taken
                over, and each parameter's optimizer state by path and field name, whatever its rule
                was. New and reshaped leaves start afresh, and a notice lists them and what was
                dropped. The values are those of `params`, and the hyperparameters this optimizer's.
            keep_count: Let leaves that start afresh share the count of those that go on, and join
                rules at the largest of their counts. Adam's steps may then be too large.

        Returns:
            A `TrainState` whose `params` have the type of `params`. Its `step` is 0, or that of
                `carry`. Donating it leaves `params` alive.

        Raises:
            ArgumentError: If leaves of different ages would share a count.

        Examples:
            >>> old = pt.Optimizer(pt.optim.adam(0.1))
            >>> state = old.step(old.init({"a": 1.0}), {"a": 1.0})
            >>> opt = pt.Optimizer({"b": pt.optim.sgd(0.1), "a": pt.optim.adam(0.01)})
            >>> state = opt.init(state.params | {"b": 0.0}, carry=state)
            >>> int(state.step), round(float(state.opt_state.rules[1][0].mu["a"]), 6)
            (1, 0.1)
        """
        params, settings = find_settings(params, settings_of(getattr(carry, "opt_state", None)))
        if not self._has_where:
            check_no_floats_in_tuples(params, settings)
        flat = flatten(params).on_device()
        if not any(TRAINABLE in tags for tags in flat.layout.tags):
            everything = flat.layout.everything
            require_floats(
                flat.layout, flat.describe(), everything, "Optimizer", offer_where_none=False
            )
        if placement is not None:
            check_placement(placement, "Optimizer.init")
        resolved = self._stepper.resolve(params, flat, settings)
        check_no_lost_settings(params, flat, resolved)
        has_own_tags = is_node(params) and not flat.layout.origin
        if self._catch_all is not None and not has_own_tags:
            unnamed = resolved.by_index[self._catch_all].layout.paths
            fields = paths_in_fields(flat)
            flax.check_no_collections(flat.layout.paths, (p for p in unnamed if p not in fields))
        initializer = self._initializer(resolved)
        first = initializer(flat, placement)
        if carry is None:
            return first
        copies = initializer.paths_from_values(flatten(first.params).buffers)

        def init(values: T) -> TrainState[T]:
            return initializer(flatten(values), placement)

        return carry_over(resolved, first, carry, copies, init, keep_count=keep_count)

    def update(
        self, params: T, opt_state: OptaxState, grads: PyTree, **extra: PyTree
    ) -> tuple[T, OptaxState]:
        """One update outside a `TrainState`. With this, several optimizers can share one tree.

        Args:
            params: The whole tree. Nothing is donated.
            opt_state: `opt.init(params).opt_state`, or what the last `update` gave.
            grads: As for `step`.
            **extra: As for `step`.

        Returns:
            The next `(params, opt_state)`, with `params` in the type that it had. The leaves that
                this optimizer does not train are unchanged.
        """
        if isinstance(opt_state, TrainState):
            raise ArgumentTypeError(
                "Optimizer.update takes opt.init(params).opt_state, not the whole TrainState."
            )
        uncounted = cast(jax.Array, None)  # `None` has no leaves, so no step is counted.
        state = self._stepper.step(TrainState(params, opt_state, uncounted), grads, extra, False)
        return state.params, state.opt_state

    def step(
        self, state: TrainState[T], grads: PyTree, *, donate: bool = False, **extra: PyTree
    ) -> TrainState[T]:
        """One update from your own gradients.

        Args:
            state: From `init`, or from the last step.
            grads: A tree of any type with a gradient at the path of each trained leaf. It may have
                other leaves too.
            donate: Reuse the memory of `state`, which is then used up.
            **extra: Keywords for the transformations that take them, such as `value=` and
                `value_fn=` for a line search. A `grad=` is paired by path too.

        Returns:
            The next state, with `step` one higher, also where `skip_nonfinite` drops the update.

        Raises:
            StructureError: If `grads` lacks a trained leaf or has it in another shape, or `state`
                was made for other leaves or rules.
        """
        _check_state(state, "Optimizer.step")
        if type(grads) is dict and type(state.params) is dict and not extra:
            new: TrainState[T] | None = self._direct_step(state, grads, (), None, donate)
            if new is not None:
                return new
        return self._stepper.step(state, grads, extra, donate)

    @overload
    def minimize(
        self,
        loss_fn: Model[P, tuple[Any, Aux]],
        *,
        has_aux: Literal[True],
        microbatches: int = 1,
        donate: bool = False,
        scope: Literal[True] = True,
        weight: Weight = None,
        metrics: Metrics = False,
        axis_name: AxisName = None,
        batch_axis: int = 0,
        sparse: "Where | None" = None,
    ) -> TrainStep[P, Aux]: ...
    @overload
    def minimize(
        self,
        loss_fn: Model[P, Any],
        *,
        has_aux: bool = False,
        microbatches: int = 1,
        donate: bool = False,
        scope: Literal[True] = True,
        weight: Weight = None,
        metrics: Metrics = False,
        axis_name: AxisName = None,
        batch_axis: int = 0,
        sparse: "Where | None" = None,
    ) -> TrainStep[P, Any]: ...
    @overload
    def minimize(
        self,
        loss_fn: Callable[Concatenate[Any, P], Any],
        *,
        has_aux: bool = False,
        microbatches: int = 1,
        donate: bool = False,
        scope: Literal[False],
        weight: Weight = None,
        metrics: Metrics = False,
        axis_name: AxisName = None,
        batch_axis: int = 0,
        sparse: "Where | None" = None,
    ) -> TrainStep[P, Any]: ...
    def minimize(
        self,
        loss_fn: Callable[..., Any],
        *,
        has_aux: bool = False,
        microbatches: int = 1,
        donate: bool = False,
        scope: bool = True,
        weight: Weight = None,
        metrics: Metrics = False,
        axis_name: AxisName = None,
        batch_axis: int = 0,
        sparse: "Where | None" = None,
    ) -> Callable[..., Any]:
        """A compiled `(state, batch, *extra) -> (state, Result)` for `loss_fn(s, batch, *extra)`.

        State writes land in `state.params`. Strings and bools in `extra` are static, and it may
        be passed by keyword too. optax gets the loss as `value=`.

        Args:
            loss_fn: Returns a scalar, or with `has_aux` a pair of a scalar and anything.
            has_aux: Put the second result of `loss_fn` into `Result.aux`.
            microbatches: Split `batch` into this many pieces, and make one update from their mean
                gradient. State is threaded through, losses are averaged, `aux` is stacked, and
                keys in `extra` are folded with the piece's index. The pieces run in a `lax.scan`,
                where XLA's CPU gradients of convolutions are slow.
            donate: Reuse the memory of `state`, which is then used up.
            scope: With `False`, `loss_fn` gets the parameters themselves, in their own type. What
                it changes in an NNX module among them is written. It may also return a `Result`,
                whose `state` is written by path.
            weight: A function from a piece of the batch to its weight of 0 or more, such as its
                count of real tokens. Losses and gradients are then weighted means, in float32 or
                wider. A piece of weight 0 adds nothing and writes no state. If all are 0, so is the
                gradient.
            metrics: `True` fills `Result.metrics` with `grad_norm` before clipping, `update_norm`,
                `skipped`, and any `loss_scale` that the step has used. A function fills it with
                what it makes of `(grads, updates)`, two `Params` of the trained leaves.
            axis_name: One or several axes of a `shard_map`, `pmap` or `vmap`, over which the batch
                is split. Every replica then takes the step that one device would take on the whole
                batch, with random keys of its own. `aux` stays its own, and so does state that is
                not floating, which the loss must make the same on each.
            batch_axis: The axis of each array of `batch` that `microbatches` cuts.
            sparse: Embedding tables, of which a step reads and writes only the rows that the loss
                looks up. Those get the dense step's update. All other rows and their optimizer
                state stay as they are: no momentum, no decay. Pass `donate=True` too, or each step
                copies the tables. Any other use of a table in the gradient raises.

        Returns:
            The step. Its `Result` has the loss from before the update. Make it once, outside the
                loop: each call of `minimize` gives a step that compiles anew.

        Examples:
            >>> opt = pt.Optimizer(pt.optim.sgd(0.5))
            >>> step = opt.minimize(lambda p, x: p["w"] * x, scope=False, metrics=True)
            >>> state, result = step(opt.init({"w": 1.0}), 4.0)
            >>> float(state.params["w"]), float(result.metrics["grad_norm"])
            (-1.0, 4.0)
        """
        arguments = MinimizeArguments(
            loss_fn=loss_fn,
            has_aux=has_aux,
            split=Split(microbatches, batch_axis, weight),
            metrics=metrics,
            replicas=Replicas.over("minimize", axis_name),
        )
        selector = None if sparse is None else match(sparse)
        steps = lru_cache(TREES)(partial(LossStep, arguments))

        def train_step(
            state: TrainState[T], batch: PyTree, *extra: PyTree, **named: PyTree
        ) -> tuple[TrainState[T], Result]:
            _check_state(state, "The step from minimize")
            params = flatten(state.params)
            leaves = flatten_state(state)
            resolved = self._stepper.resolve(state.params, params, settings_of(state.opt_state))
            structure = None if scope else structure_of(state.params, params)
            traced, rest = split_static((batch, extra, named), is_traced)
            check_integers({"batch": batch, "extra": extra, "keywords": named}, traced)
            tables = None if selector is None else select_tables(resolved, selector)
            packed = isinstance(state.params, Packed)
            step = steps(resolved, leaves.builder, structure, packed, tables)
            new, leaves, result = step(params, leaves, traced, rest, donate)
            return unflatten_state(new, leaves, resolved.has_immutable_state), result

        return train_step

    def reset(
        self,
        state: TrainState[T],
        where: "Where | None" = None,
        *,
        params: PyTree = None,
        mask: PyTree = None,
        keep_count: bool = False,
    ) -> TrainState[T]:
        """`state`, in which the selected parameters step as under a new optimizer.

        `state.step`, schedules and tuned values run on. The result has the structure, dtypes and
        shardings of `state`, so this works in a `scan`.

        Args:
            state: It stays as it is.
            where: The parameters to reset, by default all.
            params: A tree with their new values, also for those that are not trained. It may have
                other leaves too. Without it they keep their values.
            mask: One bool, or a tree with a bool array for each selected leaf, which broadcasts
                against it. Only true elements are reset and take new values. It may be traced.
            keep_count: Leave the count that a rule's leaves share, and any other scalar beside
                their moments. Adam's steps may then be over 6 times too large.

        Returns:
            A new state, in which the other parameters and their optimizer state are unchanged.

        Raises:
            ArgumentError: If part of a rule that shares a count is reset, as a `mask` tree always
                does. `resettable=True` makes that exact for Adam.

        Examples:
            >>> opt = pt.Optimizer(pt.optim.adam(0.1, resettable=True))
            >>> state = opt.step(opt.init({"a": 1.0, "b": 1.0}), {"a": 1.0, "b": 1.0})
            >>> state = opt.reset(state, "b", params={"b": 5.0})
            >>> {path: int(x) for path, x in state.opt_state.rules[0][0].age.items()}
            {'a': 1, 'b': 0}
        """
        resolved, selection = self._select(state, where, "Optimizer.reset")
        check_one_state(state.step, "Optimizer.reset")
        flat = flatten(state.params)
        leaves = flatten_state(state)
        flag, masks = read_mask(mask)
        values = None if params is None else flatten(params)
        if values is not None:
            check_overflow("Optimizer.reset", values, flat, where)
        layouts = [None if tree is None else tree.layout for tree in (values, masks)]
        job = self._reset_job(resolved, leaves.builder, selection, *layouts, keep_count)
        read = [tree for tree in (values, masks) if tree is not None]
        new, leaves, _ = job(flat, leaves, read, flag)
        return unflatten_state(new, leaves, resolved.has_immutable_state)

    def hyperparams(
        self, state: TrainState[T], where: "Where | None" = None
    ) -> dict[str, jax.Array]:
        """The values that the next step will use, by name, those of schedules included.

        It serves every optimizer from `pt.optim`, and `optax.inject_hyperparams`.

        Args:
            state: One state, or the stacked states of a population, with a value for each member.
            where: Picks the rules that train these parameters. The result has the names that all
                of them have.

        Raises:
            ArgumentError: If the picked rules disagree on a value.

        Examples:
            >>> opt = pt.Optimizer(pt.optim.sgd(lambda step: 0.5**step))
            >>> state = opt.step(opt.init({"w": 1.0}), {"w": 1.0})
            >>> float(opt.hyperparams(state)["learning_rate"])
            0.5
        """
        resolved, selection = self._select(state, where, "Optimizer.hyperparams")
        return read_hyperparams(resolved, state, selection, self._reader)

    def tune(
        self, state: TrainState[T], where: "Where | None" = None, **values: ArrayLike
    ) -> TrainState[T]:
        """`state` with new hyperparameters. Nothing compiles, and all other buffers are shared.

        Args:
            state: Of rules with `tunable=True`, or from `optax.inject_hyperparams`.
            where: The parameters of the rules to tune. It covers each of them wholly.
            **values: A number for each name, or for stacked states one for each member. They may
                be traced.

        Returns:
            A state whose next step uses `values`. Since it shares its other buffers with `state`,
                donating one uses up both.

        Raises:
            ArgumentError: For a name that a picked rule lacks, or that follows a schedule.

        Examples:
            >>> opt = pt.Optimizer(pt.optim.sgd(1.0, tunable=True))
            >>> state = opt.tune(opt.init({"w": 1.0}), learning_rate=0.25)
            >>> float(opt.step(state, {"w": 1.0}).params["w"])
            0.75
        """
        resolved, selection = self._select(state, where, "Optimizer.tune")
        return tune_state(resolved, state, selection, values)

    def _select(
        self, state: TrainState[T], where: "Where | None", what: str
    ) -> tuple[ResolvedRules, Mask]:
        _check_state(state, what)
        flat = flatten(state.params)
        selection = resolve(flat.layout, where, what)
        require_some(flat.layout, selection, what)
        return self._stepper.resolve(state.params, flat, settings_of(state.opt_state)), selection


def _check_state(state: object, what: str) -> None:
    if not isinstance(state, TrainState):
        raise ArgumentTypeError(
            f"{what} takes a TrainState, not a {type(state).__name__}. Make one with "
            "opt.init(params)."
        )
