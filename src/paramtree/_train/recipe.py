"""An optimizer's rules, resolved against one tree: the arithmetic of `init` and `update`."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp

from paramtree._base.axes import split_like
from paramtree._base.dtypes import cast, is_floating, is_narrow, wide
from paramtree._base.errors import ArgumentTypeError, StructureError
from paramtree._base.messages import Row, listing
from paramtree._base.norms import clip_by_norm
from paramtree._exec.regroup import Source, regroup
from paramtree._layout.layout import Buffers, Cover, Layout, Mask, grouped, partners, subset, union
from paramtree._layout.pairing import check_pair, described
from paramtree._train.keywords import call_update
from paramtree._train.state import OptState
from paramtree._tree.flat import Flat, flatten
from paramtree._tree.node import Node, is_node
from paramtree._tree.packed import tree_of
from paramtree._update.bounds import Bound, bounded
from paramtree._update.rounding import round_to, spacing
from paramtree.optim import _Elementwise

_EVERY_LEAF = "Every trained leaf needs a gradient. To train fewer, pass where= to the Optimizer."
_START_OVER = (
    "This state belongs to another optimizer or tree. After freezing, unfreezing, adding or "
    "casting leaves, call opt.init again."
)


@dataclass(frozen=True, eq=False)
class Recipe:
    """Which transformation and which bound each path of `layout` gets."""

    layout: Layout
    transforms: tuple[Any, ...]  # `None` for a rule that freezes or has no leaf.
    masks: tuple[Mask, ...]
    clip_norm: Any
    bounds: tuple[Bound, ...]
    bound_masks: tuple[Mask, ...]
    skip_nonfinite: bool

    @cached_property
    def mask(self) -> Mask:
        return union(self._active)

    @cached_property
    def trained(self) -> Layout:
        """The trained leaves, in buffers that belong to one rule each."""
        return subset(self.layout, *self._active)

    @property
    def is_ours(self) -> bool:
        """Whether every transformation is from `pt.optim`."""
        return all(tx is None or isinstance(tx, _Elementwise) for tx in self.transforms)

    @property
    def _active(self) -> list[Mask]:
        return [m for tx, m in zip(self.transforms, self.masks, strict=True) if tx is not None]

    def init(self, buffers: Buffers, apart: frozenset[str]) -> OptState:
        """The first state. The state of the paths in `apart` shares no buffer."""
        old = regroup(self.trained, (self.layout, buffers))
        rows: list[Row] = [
            (path, str(dtype))
            for path, (_, dtype) in described(self.trained, old).items()
            if not is_floating(dtype)
        ]
        if rows:
            headline = (
                "Optimizer: only floating leaves can be trained, but these are tagged 'trainable'."
            )
            raise ArgumentTypeError(listing(headline, rows, "Freeze them with p.freeze(where)."))
        exact = (self.trained, [x.astype(wide(x.dtype)) for x in old])
        states = []
        for tx, mask in zip(self.transforms, self.masks, strict=True):
            view = _separated(self._view(tx, mask), apart)
            with _optax_promotion():
                states.append(() if tx is None else tx.init(tree_of(view, regroup(view, exact))))
        narrow = _separated(self._narrow(old).layout, apart)
        residual = (
            tree_of(narrow, map(jnp.zeros_like, regroup(narrow, exact))) if narrow.paths else None
        )
        state: OptState = jax.tree.map(_strong, OptState(tuple(states), residual))
        return state

    def update(
        self, params: Source, state: OptState, grads: Source, extra: Mapping[str, Any]
    ) -> tuple[Buffers, OptState, Buffers]:
        """The new buffers of `trained`, the new state, and the gradient in such buffers."""
        trained, old = self.trained, regroup(self.trained, params)
        check_pair(
            "Optimizer",
            ("params", described(trained, old)),
            ("grads", described(*grads)),
            _EVERY_LEAF,
            unfit_remedy="A gradient has its parameter's shape. For a batch of them, use jax.vmap.",
            allow_extra=True,
        )
        narrow = self._narrow(old)
        self._check_state(state, narrow.layout)
        gradient = regroup(trained, grads, dtypes=[wide(x.dtype) for x in old])
        gradient = tuple(map(split_like, gradient, old))
        given = gradient
        if self.skip_nonfinite:
            # Such a step is dropped, but its NaNs would still reach a derivative through it.
            gradient = tuple(jnp.where(jnp.isfinite(g), g, 1) for g in gradient)
        if self.clip_norm is not None:
            gradient = clip_by_norm(gradient, self.clip_norm)

        exact = old
        if state.residual is not None:
            residual = regroup(narrow.layout, (state.residual._layout, state.residual._buffers))
            exact = narrow.put(old, tuple(map(_restore, narrow.pick(old), residual)))
        steps, states = [], list(state.rules)
        for n, (tx, mask) in enumerate(zip(self.transforms, self.masks, strict=True)):
            if tx is not None:
                step, states[n] = self._transform(tx, mask, states[n], exact, gradient, extra)
                steps.append(step)
        new = tuple(
            x + split_like(step.astype(x.dtype), x)
            for x, step in zip(exact, regroup(trained, *steps), strict=True)
        )
        new, rest = self._bounded(new), None
        kept = narrow.put(new, tuple(map(_rounded, narrow.pick(new), narrow.pick(old))))
        kept = tuple(cast(x, o.dtype) for x, o in zip(kept, old, strict=True))
        if state.residual is not None:
            # Rounding may have crossed a bound.
            kept = self._bounded(kept, functions=False)
            pairs = zip(narrow.pick(new), narrow.pick(kept), strict=True)
            lost = [x - k.astype(x.dtype) for x, k in pairs]
            rest = state.residual._with(regroup(state.residual._layout, (narrow.layout, lost)))
        return kept, jax.tree.map(_as_before, OptState(tuple(states), rest), state), given

    def _bounded(self, buffers: Buffers, functions: bool = True) -> Buffers:
        chosen = [n for n, bound in enumerate(self.bounds) if functions or not callable(bound)]
        masks = [partners(self.trained, subset(self.layout, self.bound_masks[n])) for n in chosen]
        return bounded(Flat(self.trained, buffers, tuple), masks, [self.bounds[n] for n in chosen])

    def _transform(
        self,
        tx: Any,
        mask: Mask,
        state: Any,
        exact: Buffers,
        gradient: Buffers,
        extra: Mapping[str, Any],
    ) -> tuple[Source, Any]:
        # The state may be packed or split otherwise than the parameters, and is the larger.
        view = self._view(tx, mask)
        nodes = [n for n in jax.tree.leaves(state, is_leaf=is_node) if isinstance(n, Node)]
        twin = next((n for n in nodes if n._layout.paths == view.paths), None)
        if twin is not None and (isinstance(tx, _Elementwise) or not twin._layout.shared):
            view = twin._layout
        else:
            twin = None

        def seen(source: Source, dtypes: Any = None) -> Any:
            own = regroup(view, source, dtypes=dtypes)
            return tree_of(
                view, own if twin is None else map(_split_like_state, own, twin._buffers)
            )

        params, keywords = seen((self.trained, exact)), dict(extra)
        # A line search takes a gradient of its own. Other rules may ignore one that is not theirs.
        given = flatten(None if isinstance(tx, _Elementwise) else keywords.get("grad"))
        sides = ("params", described(*flatten(params).source)), ("grad=", described(*given.source))
        pair = partial(check_pair, "Optimizer", *sides, _EVERY_LEAF, allow_extra=True)
        if given.layout.index.keys() >= set(view.paths):
            pair()
            keywords["grad"] = seen(given.source, [x.dtype for x in params._buffers])
        try:
            with _optax_promotion():
                step, new = call_update(tx, seen((self.trained, gradient)), state, params, keywords)
        except (ValueError, TypeError, AttributeError):
            self._explain(tx, params, state)
            if given.buffers:
                pair()
            raise
        reshaped = any(
            a.shape != b.shape for a, b in zip(step._buffers, params._buffers, strict=True)
        )
        if reshaped or (twin is None and nodes):
            self._explain(tx, params, state)
        return (view, step._buffers), new

    @staticmethod
    def _explain(tx: Any, params: Any, state: Any) -> None:
        """Raise if `state` is not one that `tx` would make for `params`."""
        sides = [flatten(tree) for tree in (jax.eval_shape(tx.init, params), state)]
        needed, found = (described(*flat.source) for flat in sides)
        check_pair("Optimizer", ("the state it needs", needed), ("opt_state", found), _START_OVER)

    def _view(self, tx: Any, mask: Mask) -> Layout:
        """What a rule's transformation sees: buffers if it is elementwise, otherwise leaves."""
        view = subset(self.layout, mask)
        return view if isinstance(tx, _Elementwise) else view.unpacked()

    def _narrow(self, old: Buffers) -> Cover:
        return Cover(
            self.trained, bytes(is_narrow(dtype) for _, dtype in self.trained.describe(old))
        )

    def _check_state(self, state: Any, narrow: Layout) -> None:
        if not isinstance(state, OptState) or len(state.rules) != len(self.transforms):
            raise StructureError(f"Optimizer: opt_state does not fit the rules.\n{_START_OVER}")
        changed = set(narrow.paths).symmetric_difference(state.residual or ())
        if changed:
            headline = "Optimizer: the 16-bit leaves that are trained are not those of opt_state."
            raise StructureError(
                listing(headline, [(path, "") for path in sorted(changed)], _START_OVER)
            )


def _optax_promotion() -> Any:
    """optax mixes floats with its integer counts, which strict promotion would refuse."""
    return jax.numpy_dtype_promotion("standard")


def _separated(layout: Layout, apart: frozenset[str]) -> Layout:
    keys = [
        None if path in apart else place[0]
        for path, place in zip(layout.paths, layout.places, strict=True)
    ]
    return grouped(layout, keys, [layout.packed_shapes.get(i, ()) for i in range(len(keys))])


def _split_like_state(x: Any, state: Any) -> Any:
    return split_like(x, state) if getattr(state, "shape", None) == x.shape else x


def _rounded(x: Any, like: Any) -> Any:
    return round_to(x, like.dtype)


def _restore(rounded: Any, residual: Any) -> Any:
    """The float32 value behind a 16-bit parameter."""
    value, residual = rounded.astype(jnp.float32), split_like(residual, rounded)
    # More than rounding could have left: the parameter has been replaced since.
    return value + jnp.where(jnp.abs(residual) <= spacing(value, rounded.dtype) / 2, residual, 0)


def _strong(x: Any) -> Any:
    x = jnp.asarray(x)
    return cast(x, x.dtype)


def _as_before(new: Any, old: Any) -> Any:
    """`new` in the type of `old`, so that the next step runs the same program."""
    new = _strong(new)
    if new.shape != old.shape:
        raise StructureError(
            f"Optimizer: a leaf of opt_state has shape {old.shape}, where {new.shape} is needed.\n"
            f"{_START_OVER}"
        )
    return split_like(new.astype(old.dtype) if is_floating(old.dtype) else new, old)
