"""Stage 1: one gradient for the whole batch, from a loss or as the user gives it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps

import jax
import jax.numpy as jnp

from paramtree._base.arrays import Array, PyTree, are_raw_keys
from paramtree._base.dtypes import is_complex, is_key
from paramtree._base.errors import ArgumentError, ArgumentTypeError
from paramtree._base.messages import listing, some
from paramtree._exec.regroup import Source
from paramtree._layout.layout import Buffers, Layout
from paramtree._layout.pairing import types_by_path
from paramtree._model.gradients import differentiate
from paramtree._model.replicas import OnReplica, Replicas
from paramtree._model.result import Result
from paramtree._train.rules import ResolvedRules
from paramtree._train.sparse.lookups import with_rows
from paramtree._train.step.microbatches import Microbatches, Split
from paramtree._train.step.values import Reduced
from paramtree._train.views import View
from paramtree._tree.flatten import flatten
from paramtree._tree.static_args import split_static
from paramtree.optim._keywords import HOW_TO_TUNE, OBJECTIVES, OPTAX_KEYWORDS
from paramtree.optim._transforms import Keywords


@dataclass(frozen=True)
class LossReducer:
    """Averages the gradient of a loss over the microbatches of each replica, and then over those.

    Attributes:
        loss: A `Loss`.
        trained: The leaves to differentiate by.
        tables: Those of them whose gradients are wanted as rows. Each has a buffer of its own.
        state: The leaves that the loss may write.
        split: How to cut the batch.
        replicas: The named axes over which the batch is spread.
    """

    loss: Callable[..., Result]
    trained: Layout
    tables: Layout
    state: Layout
    split: Split
    replicas: Replicas

    def reduce(
        self, params: Source, loss_scale: Array | None, batch: PyTree, args: PyTree, kw: PyTree
    ) -> tuple[Reduced, Result]:
        """Differentiate the loss, which takes `batch`, `args` and `kw`, at all of `params`."""
        # Each replica and microbatch folds its index into every key that it is given. Keys that are
        # rows of the batch are data, so only single keys go that way.
        keys, data = split_static(batch, _is_one_key)

        dense = self.trained.without(self.tables)

        def gradient(
            buffers: Buffers, batch: PyTree, extra: PyTree, factor: Array | None
        ) -> OnReplica:
            def at(own: Source) -> tuple[Result, Buffers]:
                return differentiate(
                    self.loss,
                    own,
                    self.trained,
                    (batch, *extra["extra"]),
                    extra["keywords"],
                    self.replicas,
                    [x for x in (factor, loss_scale) if x is not None],
                )

            own = Source(params.layout, buffers)
            if self.tables.paths:
                return with_rows(at, own, self.trained, self.tables)
            return OnReplica(*at(own))

        def on_replica(own: Source, arguments: PyTree) -> OnReplica:
            own_batch = data.fill(arguments.pop("batch"))
            microbatches = Microbatches(gradient, own, dense, self.state, self.replicas)
            return microbatches.mean(own_batch, arguments, self.split)

        arguments = {"batch": keys, "extra": args, "keywords": kw}  # Errors show these names.
        result, grads, rows, _ = self.replicas.run(on_replica, params, arguments)
        reduced = Reduced(
            gradient=Source(dense, grads),
            keywords={"value": result.loss},
            needs_conjugate=True,
            writes=[flatten(result.state).source],
            loss_scale=loss_scale,
            rows=rows,
        )
        return reduced, result


def _is_one_key(x: object) -> bool:
    if isinstance(x, jax.Array) and is_key(x.dtype):
        return not x.ndim
    return are_raw_keys(x) and len(getattr(x, "shape", ())) == 1


def accept_gradient(
    resolved: ResolvedRules, params: Source, gradient: Source, keywords: Keywords
) -> Reduced:
    """Take a gradient that the user has reduced. Raise where only `minimize` could interpret it."""
    arguments = resolved.arguments
    if resolved.is_ours and (unknown := sorted(keywords.keys() - OPTAX_KEYWORDS)):
        raise ArgumentTypeError(
            f"Optimizer: nothing in pt.optim takes the keyword {some(unknown)}. {HOW_TO_TUNE}"
        )
    if arguments.loss_scale:
        raise ArgumentError(
            "Optimizer: with loss_scale=True only minimize can take a step, since it has to scale "
            "the loss. For gradients of your own, leave loss_scale= out."
        )
    if arguments.conjugate is None:
        _check_real(params, resolved.trained)
    if arguments.conjugate and "grad" in keywords:  # A line search takes a gradient of its own.
        keywords = {**keywords, "grad": jax.tree.map(_conjugate, keywords["grad"])}
    return Reduced(gradient, keywords, needs_conjugate=bool(arguments.conjugate))


def _check_real(params: Source, trained: Layout) -> None:
    types = types_by_path(params.layout, params.buffers, params.layout.paths_in(trained))
    if rows := [path for path, found in types.items() if is_complex(found.dtype)]:
        headline = (
            "Optimizer: these leaves are complex, and descent needs JAX's gradient conjugated."
        )
        remedy = (
            "Give the Optimizer conjugate=True for that of jax.grad or pt.value_and_grad, or "
            "conjugate=False for one that you have conjugated."
        )
        raise ArgumentError(listing(headline, rows, remedy))


def _conjugate(x: object) -> object:
    return jnp.conj(x) if isinstance(x, (jax.Array, complex)) else x


def complete_objectives(keywords: Keywords, view: View, *params: Source) -> Keywords:
    """Wrap each objective among `keywords`, so that it also gets the leaves outside a rule."""

    def complete(objective: Callable[..., Array]) -> Callable[..., Array]:
        @wraps(objective)  # optax reads from its signature which keywords to pass.
        def on_whole_tree(tree: PyTree, *args: object, **kw: object) -> Array:
            return objective(view.complete(view.read(tree), *params), *args, **kw)

        return on_whole_tree

    return {name: complete(x) if name in OBJECTIVES else x for name, x in keywords.items()}
