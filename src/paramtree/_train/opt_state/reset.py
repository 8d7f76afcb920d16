"""`Optimizer.reset`: new values and a first optimizer state for some parameters."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from paramtree._base.arrays import ARRAYS, broadcasts, is_one_bool
from paramtree._base.axes import split_like
from paramtree._base.errors import ArgumentError, ArgumentTypeError, StructureError
from paramtree._base.messages import listing, shorten, some
from paramtree._exec.flat import AnyFlat
from paramtree._exec.jobs import StepJob
from paramtree._exec.program import Columns
from paramtree._exec.regroup import Source, regroup
from paramtree._layout.layout import Buffers, Cover, Layout
from paramtree._layout.masks import Mask, union
from paramtree._layout.pairing import check_pair, types_by_path, types_within
from paramtree._train.init import init_opt_state
from paramtree._train.opt_state.paths import RESIDUAL, Stage, fields_in_memory, stages_of
from paramtree._train.rules import EXACT_WAYS, START_OVER, ResolvedRules, check_opt_state
from paramtree._train.state import state_layout_of
from paramtree._tree.flatten import flatten
from paramtree._tree.optax_state import OLD_COUNT, OptaxState

WHAT = "Optimizer.reset"
_NARROW_DOWN = "Cover every selected leaf, or select fewer with where=."
Masks = Callable[[str], Any]  # From the path of a leaf to its mask, which broadcasts against it.


def read_mask(mask: Any) -> tuple[Any, AnyFlat | None]:
    """Read `mask=` as one bool, or else as a tree."""
    if mask is None:
        return True, None
    if is_one_bool(mask):
        return mask, None
    if jax.tree_util.all_leaves([mask]) and not (isinstance(mask, ARRAYS) and mask.shape):
        raise ArgumentTypeError(
            f"{WHAT}: mask= is one bool or a tree of bool arrays, not {shorten(repr(mask))}. A "
            "selector goes into where=."
        )
    return None, flatten(mask, numbers=True)


def reset_job(
    resolved: ResolvedRules,
    treedef: Any,
    selection: Mask,
    values: Layout | None,
    masks: Layout | None,
    keep_count: bool,
) -> StepJob:
    """It writes the parameters and `(opt_state, step)`, and reads the trees that are given."""
    params = Cover(resolved.layout, union([resolved.mask, selection]), "params")
    chosen = resolved.layout.subset(selection)
    selected = params.layout.paths_in(chosen)
    given = {
        side: Cover(layout, layout.paths_in(chosen), side)
        for side, layout in (("params=", values), ("mask=", masks))
        if layout is not None
    }

    def body(p: Any, s: Any, read: Columns, flag: Any, _: None) -> Any:
        written = p, s
        old, (opt_state, step) = (params.layout, written[0]), treedef.unflatten(written[1])
        sources = {
            side: (given[side].layout, column) for side, column in zip(given, read, strict=True)
        }
        ours = types_by_path(*old, selected)
        if masks is None:
            # On Auto axes, a new value takes the sharding of the old only if XLA sees both used.
            mask_of = dict.fromkeys(ours, lax.optimization_barrier(flag)).__getitem__
        else:
            mask_of = _masks(ours, sources["mask="], masks).__getitem__
        new = written[0]
        if values is not None:
            _check_values(ours, sources["params="], values)
            new = _replace(old, selected, sources["params="], mask_of)
        check_opt_state(resolved, opt_state, WHAT)
        first = init_opt_state(resolved, (params.layout, new))
        opt_state = _reset(resolved, opt_state, first, ours, mask_of, masks is None, keep_count)
        return new, tuple(jax.tree.leaves((opt_state, step))), None

    rest = Cover(state_layout_of(treedef))
    return StepJob(WHAT, body, params, rest, list(given.values()))


def _check_values(ours: Any, given: Source, whole: Layout) -> None:
    check_pair(
        WHAT,
        ("the state", ours),
        ("params=", types_within(whole, *given)),
        _NARROW_DOWN,
        unfit_remedy="A reset keeps each shape. To change one, use opt.init(params, carry=state).",
        allow_extra=True,
    )


def _masks(ours: Any, given: Source, whole: Layout) -> dict[str, Any]:
    """The mask of each selected leaf, checked."""
    theirs = types_within(whole, *given)
    if rows := [(p, str(theirs[p][1])) for p in ours if p in theirs and theirs[p][1] != np.bool_]:
        remedy = "Make them with a comparison, or with .astype(bool)."
        raise ArgumentTypeError(listing(f"{WHAT}: mask= must hold bools.", rows, remedy))
    check_pair(
        WHAT,
        ("the state", ours),
        ("mask=", theirs),
        f"mask= is one bool, or a tree like {{path: bools}}. {_NARROW_DOWN}",
        unfit_remedy="A mask broadcasts against its leaf: for the rows of a matrix, add [:, None].",
        fits=lambda leaf, mask: broadcasts(mask[0], leaf[0]),
        allow_extra=True,
    )
    return dict(zip(given[0].paths, regroup(given[0].unpacked(), given), strict=True))


def _replace(old: Source, chosen: Mask, new: Source, mask_of: Masks) -> Buffers:
    """The buffers of `old`, with the values of `new` at the `chosen` paths, within their masks."""
    part = old[0].subset(chosen)
    before = regroup(part, old)
    after = tuple(map(split_like, regroup(part, new, dtypes=[x.dtype for x in before]), before))
    flags = _in_buffers(part, before, list(map(mask_of, part.paths)))
    after = tuple(map(jnp.where, flags, after, before))
    return regroup(old[0], (part, after), old)


def _in_buffers(layout: Layout, like: Buffers, masks: list[Any]) -> list[Any]:
    """A mask for each buffer, from one for each path."""
    if all(mask is masks[0] and not jnp.ndim(mask) for mask in masks):
        return masks[: len(like)]
    shapes = [shape for shape, _ in layout.describe(like)]
    whole = regroup(layout, (layout.unpacked(), list(map(jnp.broadcast_to, masks, shapes))))
    return list(map(split_like, whole, like))


def _reset(
    resolved: ResolvedRules,
    opt_state: OptaxState,
    first: Any,
    selected: Any,
    mask_of: Masks,
    whole_leaves: bool,
    keep_count: bool,
) -> Any:
    """Copy from `first` all of `opt_state` that belongs to the `selected` parameters."""
    old, new = flatten({"opt_state": opt_state}), flatten({"opt_state": first})
    found = old.types_by_path()
    check_pair(WHAT, ("the state it needs", new.types_by_path()), ("state", found), START_OVER)
    owners = {f"{RESIDUAL}/{path}": path for path in selected}
    fields = fields_in_memory(opt_state.rules, resolved.structure)
    for stage in stages_of(found, fields, resolved.layout.index):
        rule = resolved.rules[stage.rule]
        sharing = rule.layout.paths if stage.is_opaque else stage.by_parameter
        if not (touched := [path for path in sharing if path in selected]):
            continue
        per_parameter = {
            path: p for p in touched for path in stage.by_parameter.get(p, {}).values()
        }
        if not whole_leaves:
            _check_elementwise(per_parameter, found, selected)
        owners |= per_parameter
        is_whole = whole_leaves and len(touched) == len(sharing)
        owners |= dict.fromkeys(_shared(stage, found, touched, is_whole, keep_count), touched[0])
    chosen = bytes(path in owners for path in old.layout.paths)
    buffers = _replace(old.source, chosen, new.source, lambda path: mask_of(owners[path]))
    return old.rebuild(buffers)["opt_state"]


def _shared(
    stage: Stage, found: Any, touched: list[str], is_whole: bool, keep_count: bool
) -> list[str]:
    """The paths that the leaves of `stage` share, and that are reset with the `touched` ones."""
    if stage.is_opaque and not is_whole:
        headline = f"{WHAT}: '{shorten(stage.prefix)}' does not keep these leaves' state by path."
        remedy = "Give them a rule of their own, and reset all of it."
        raise StructureError(listing(headline, touched, remedy))
    if keep_count:
        return [path for path in stage.shared.values() if stage.is_opaque and found[path][0]]
    if stage.shared and not is_whole:
        headline = (
            f"{WHAT}: this resets only part of a rule, all of which shares "
            f"{some(list(stage.shared))} in '{shorten(stage.prefix)}'. {OLD_COUNT}"
        )
        raise ArgumentError(listing(headline, touched, EXACT_WAYS))
    return list(stage.shared.values())


def _check_elementwise(owners: dict[str, str], found: Any, selected: Any) -> None:
    """A field may have more leading axes than its parameter, as the history of L-BFGS does."""
    rows = [
        (path, f"has shape {shape}, and its parameter {leaf_shape}")
        for path, parameter in owners.items()
        if (leaf_shape := selected[parameter][0])
        and (shape := found[path][0])[-len(leaf_shape) :] != leaf_shape
    ]
    if rows:
        headline = f"{WHAT}: mask= picks elements, but this state is not kept for each element."
        raise StructureError(listing(headline, rows, "Reset whole leaves, without a mask tree."))
