"""`Optimizer`: a rule table of optax transformations."""

from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any, Literal, ParamSpec, Protocol, Self, TypeVar, overload

import jax
import optax

from paramtree._base.dtypes import ARRAYS
from paramtree._base.errors import ArgumentError, ArgumentTypeError
from paramtree._base.messages import shorten
from paramtree._base.tracing import is_tracer
from paramtree._base.unpicklable import Unpicklable
from paramtree._layout.layout import TRAINABLE
from paramtree._layout.selectors import IS_TRAINABLE, Where, match, require_floats, rule_table
from paramtree._model.result import Result
from paramtree._model.running import Model
from paramtree._train.rules import TREES, Rules, recipes
from paramtree._train.start import Starter
from paramtree._train.state import TrainState, rest_of, state_of
from paramtree._train.steps import gradient_step, loss_step
from paramtree._tree.flatten import flatten
from paramtree._tree.packed import Packed
from paramtree._tree.statics import check_integers, split_static
from paramtree._update.bounds import Bound, read_bounds
from paramtree.sharding._placement import Placement, checked_placement

P = ParamSpec("P")
T = TypeVar("T")
Aux = TypeVar("Aux", covariant=True)


class TrainStep(Protocol[P, Aux]):
    """What `minimize` gives. It takes the loss's arguments, with a state in place of the scope."""

    def __call__(
        self, state: TrainState[T], /, *args: P.args, **kw: P.kwargs
    ) -> tuple[TrainState[T], Result[jax.Array, Aux]]: ...


class Optimizer(Unpicklable):
    """Trains the trainable leaves within `where`. The others get no state and no decay.

    Transformations from `pt.optim` run on whole buffers. Any other sees a `Params` of its rule's
    leaves, so it is right on a `Packed` too. For 16-bit parameters the state is float32 and keeps
    what rounding loses, so that small steps add up.

    Args:
        tx_or_rules: An optax transformation, or a rule table of them, in which `None` freezes. A
            leaf with no rule raises, and so does a rule that gets no leaf.
        where: The part of the tree that this optimizer looks at.
        clip_norm: Scale the gradients of all that it trains down to this global norm.
        constraints: Rules for `pt.project`, applied to the trained leaves after each update.
        skip_nonfinite: Where a gradient is NaN or infinite, or a parameter, its optimizer state or
            a state variable would become so, drop that step's update and state writes. `step`
            still advances.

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

    def __deepcopy__(self, memo: Any) -> Self:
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
    ) -> None:
        rules = tx_or_rules if isinstance(tx_or_rules, Mapping) else {IS_TRAINABLE: tx_or_rules}
        selectors, transforms = rule_table(rules, "Optimizer")
        for tx in transforms:
            if tx is not None and not (hasattr(tx, "init") and hasattr(tx, "update")):
                raise ArgumentTypeError(
                    f"Optimizer: {shorten(repr(tx))} is no optax transformation. Make one with a "
                    "call like pt.optim.adam(1e-3)."
                )
        if clip_norm is not None and not is_tracer(clip_norm) and not 0 < clip_norm < float("inf"):
            raise ArgumentError(
                f"Optimizer: clip_norm must be above 0 and finite, or None, not {clip_norm}."
            )
        bounded, bounds = read_bounds({} if constraints is None else constraints, "Optimizer")
        within = IS_TRAINABLE if where is None else match(where) & IS_TRAINABLE
        # These caches do not refer to `self`, so an optimizer made inside a trace dies with it.
        self._recipe = recipes(
            Rules(within, selectors, transforms, clip_norm, bounded, bounds, skip_nonfinite)
        )
        self._starter = lru_cache(TREES)(Starter)
        self._gradient_step = lru_cache(TREES)(gradient_step)

    def init(self, params: T, *, placement: Placement | None = None) -> TrainState[T]:
        """A state that holds a copy of `params`.

        Args:
            params: Any pytree. Optimizer state is sharded like its parameter.
            placement: Shard the optimizer state alone by this, as if it were the parameters.
                Inside `jit` on Auto axes it is the only way to know a sharding.
        """
        flat = flatten(params).on_device()
        if not any(TRAINABLE in tags for tags in flat.layout.tags):
            require_floats(*flat.source, flat.layout.everything, "Optimizer")
        placement = None if placement is None else checked_placement(placement, "Optimizer.init")
        return self._starter(self._recipe(flat.layout))(flat, placement)

    def update(self, params: T, opt_state: Any, grads: Any, **extra: Any) -> tuple[T, Any]:
        """The next `(params, opt_state)`. With this, several optimizers can share one tree.

        `grads` may cover more than is trained, and `extra` goes to optax. A `grad=` in it is
        paired by path too.
        """
        if isinstance(opt_state, TrainState):
            raise ArgumentTypeError(
                "Optimizer.update takes opt.init(params).opt_state, not the whole TrainState."
            )
        uncounted: Any = None
        state = self._apply(TrainState(params, opt_state, uncounted), grads, extra, False)
        return state.params, state.opt_state

    def step(
        self, state: TrainState[T], grads: Any, *, donate: bool = False, **extra: Any
    ) -> TrainState[T]:
        """The next state. `donate` reuses the memory of `state`, which is then used up."""
        _check_state(state, "Optimizer.step")
        return self._apply(state, grads, extra, donate)

    @overload
    def minimize(
        self,
        loss_fn: Model[P, tuple[Any, Aux]],
        *,
        has_aux: Literal[True],
        microbatches: int = 1,
        donate: bool = False,
    ) -> TrainStep[P, Aux]: ...
    @overload
    def minimize(
        self,
        loss_fn: Model[P, Any],
        *,
        has_aux: bool = False,
        microbatches: int = 1,
        donate: bool = False,
    ) -> TrainStep[P, Any]: ...
    def minimize(
        self,
        loss_fn: Callable[..., Any],
        *,
        has_aux: bool = False,
        microbatches: int = 1,
        donate: bool = False,
    ) -> Callable[..., Any]:
        """A compiled `(state, batch, *extra) -> (state, Result)` for `loss_fn(s, batch, *extra)`.

        State writes land in `state.params`. Strings and bools in `extra` are static, and it may
        be passed by keyword too. optax gets the loss as `value=`.

        Args:
            loss_fn: Returns a scalar, or with `has_aux` a pair of a scalar and anything.
            has_aux: Put the second result of `loss_fn` into `Result.aux`.
            microbatches: Split `batch` on its first axis into this many pieces, and make one
                update from their mean gradient. State is threaded through, losses are averaged,
                `aux` is stacked, and keys in `extra` are folded with the piece's index. The
                pieces run in a `lax.scan`, where XLA's CPU gradients of convolutions are slow.
            donate: Reuse the memory of `state`, which is then used up.
        """
        if not isinstance(microbatches, int) or microbatches < 1:
            raise ArgumentError(
                f"minimize: microbatches is an int of 1 or more, not {microbatches!r}."
            )
        compiled = lru_cache(TREES)(partial(loss_step, loss_fn, has_aux, microbatches))

        def train_step(
            state: TrainState[T], batch: Any, *extra: Any, **named: Any
        ) -> tuple[TrainState[T], Result]:
            _check_state(state, "The step from minimize")
            flat, rest = flatten(state.params), rest_of(state)
            recipe, packed = self._recipe(flat.layout), isinstance(state.params, Packed)
            job, questions = compiled(recipe, rest.treedef, packed)
            traced, static = split_static((batch, (extra, named)), _is_traced)
            check_integers({"batch": batch, "extra": extra, "keywords": named}, traced)
            params, new, result = job(
                (flat, rest, flat), traced, (static, questions.changes()), donate
            )
            return state_of(params, new, recipe.is_ours), result

        return train_step

    def _apply(
        self, state: TrainState[T], grads: Any, extra: dict[str, Any], donate: bool
    ) -> TrainState[T]:
        flat, rest, given = flatten(state.params), rest_of(state), flatten(grads)
        recipe = self._recipe(flat.layout)
        job, questions = self._gradient_step(recipe, rest.treedef, given.layout)
        traced, static = split_static(extra, _is_traced) if extra else (None, None)
        if traced:
            check_integers(extra, traced)
        params, new, _ = job((flat, rest, given), traced, (static, questions.changes()), donate)
        return state_of(params, new, recipe.is_ours)


def _is_traced(x: Any) -> bool:
    return isinstance(x, (*ARRAYS, int, float, complex)) and not isinstance(x, bool)


def _check_state(state: Any, what: str) -> None:
    if not isinstance(state, TrainState):
        raise ArgumentTypeError(
            f"{what} takes a TrainState, not a {type(state).__name__}. Make one with "
            "opt.init(params)."
        )
