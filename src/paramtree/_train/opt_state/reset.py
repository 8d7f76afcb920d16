"""`Optimizer.reset`: new values and a first optimizer state for some parameters."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from paramtree._base.arrays import ARRAYS, Array, PyTree, broadcasts, is_one_bool
from paramtree._base.axes import split_like
from paramtree._base.errors import ArgumentError, ArgumentTypeError, StructureError
from paramtree._base.messages import listing, shorten, some
from paramtree._exec.flat import AnyFlat
from paramtree._exec.jobs import StepJob
from paramtree._exec.program import Columns
from paramtree._exec.regroup import Source, regroup
from paramtree._layout.layout import Buffers, Cover, Layout
from paramtree._layout.masks import Mask, union
from paramtree._layout.pairing import TypesByPath, check_pair, types_by_path, types_within
from paramtree._train.init import init_opt_state
from paramtree._train.rules import EXACT_WAYS, OLD_COUNT, START_OVER, ResolvedRules, check_opt_state
from paramtree._train.state import StateStructure
from paramtree._tree.flatten import flatten
from paramtree._tree.optax_state import AnyOptState
from paramtree._tree.state_table import OPT_STATE, RESIDUAL, Link, StateTable, flatten_opt_state

WHAT = "Optimizer.reset"
_NARROW_DOWN = "Cover every selected leaf, or select fewer with where=."


class ResetMask(NamedTuple):
    """`mask=`, which is one of these two."""

    flag: bool | Array | None
    tree: AnyFlat | None


def read_mask(mask: PyTree) -> ResetMask:
    if mask is None:
        return ResetMask(True, None)
    if is_one_bool(mask):
        return ResetMask(mask, None)
    is_bare_array = isinstance(mask, ARRAYS) and bool(mask.shape)
    if jax.tree_util.all_leaves([mask]) and not is_bare_array:
        raise ArgumentTypeError(
            f"{WHAT}: mask= is one bool or a tree of bool arrays, not {shorten(repr(mask))}. A "
            "selector goes into where=."
        )
    return ResetMask(None, flatten(mask, numbers=True))


def reset_job(
    resolved: ResolvedRules,
    state: StateStructure,
    selection: Mask,
    values: Layout | None,
    masks: Layout | None,
    keep_count: bool,
) -> StepJob:
    """Plan a reset. Its job reads the trees `params=` and `mask=`, if their layouts are given."""
    params = Cover(resolved.layout, union([resolved.mask, selection]), "params")
    chosen = resolved.layout.subset(selection)
    is_selected = params.layout.paths_in(chosen)
    given = {
        name: Cover(layout, layout.paths_in(chosen), name)
        for name, layout in (("params=", values), ("mask=", masks))
        if layout is not None
    }

    def body(
        old: Buffers, leaves: Buffers, read: Columns, flag: Array, _: None
    ) -> tuple[Buffers, Buffers, None]:
        opt_state, step = state.treedef.unflatten(leaves)
        sources = {name: Source(given[name].layout, x) for name, x in zip(given, read, strict=True)}
        selected = types_by_path(params.layout, old, is_selected)
        if masks is None:
            # On Auto axes, a new value takes the sharding of the old only if XLA sees both used.
            # The barrier keeps it from folding a constant flag, and the old value with it.
            mask_of = dict.fromkeys(selected, lax.optimization_barrier(flag))
        else:
            mask_of = _checked_masks(selected, sources["mask="], masks)
        new = old
        if values is not None:
            _check_values(selected, sources["params="], values)
            new = _replace(Source(params.layout, old), is_selected, sources["params="], mask_of)

        check_opt_state(resolved, opt_state, WHAT)
        stored = flatten_opt_state(opt_state)
        first = flatten_opt_state(init_opt_state(resolved, Source(params.layout, new)))
        needed = ("the state it needs", first.types_by_path())
        check_pair(WHAT, needed, ("state", stored.types_by_path()), START_OVER)
        owners = _find_owners(resolved, opt_state, selected, masks is None, keep_count)
        is_reset = bytes(path in owners for path in stored.layout.paths)
        state_masks = {path: mask_of[parameter] for path, parameter in owners.items()}
        buffers = _replace(stored.source, is_reset, first.source, state_masks)
        return new, tuple(jax.tree.leaves((stored.rebuild(buffers)[OPT_STATE], step))), None

    return StepJob(WHAT, body, params, Cover(state.layout), list(given.values()))


def _check_values(selected: TypesByPath, given: Source, whole: Layout) -> None:
    check_pair(
        WHAT,
        ("the state", selected),
        ("params=", types_within(whole, *given)),
        _NARROW_DOWN,
        unfit_remedy="A reset keeps each shape. To change one, use opt.init(params, carry=state).",
        allow_extra=True,
    )


def _checked_masks(selected: TypesByPath, given: Source, whole: Layout) -> dict[str, Array]:
    """The mask of each selected leaf, which broadcasts against it."""
    types = types_within(whole, *given)
    dtypes = {path: types[path].dtype for path in selected if path in types}
    if rows := [(path, str(dtype)) for path, dtype in dtypes.items() if dtype != np.bool_]:
        remedy = "Make them with a comparison, or with .astype(bool)."
        raise ArgumentTypeError(listing(f"{WHAT}: mask= must hold bools.", rows, remedy))
    check_pair(
        WHAT,
        ("the state", selected),
        ("mask=", types),
        f"mask= is one bool, or a tree like {{path: bools}}. {_NARROW_DOWN}",
        unfit_remedy="A mask broadcasts against its leaf: for the rows of a matrix, add [:, None].",
        fits=lambda leaf, mask: broadcasts(mask.shape, leaf.shape),
        allow_extra=True,
    )
    return dict(zip(given.layout.paths, regroup(given.layout.unpacked(), given), strict=True))


def _replace(old: Source, chosen: Mask, new: Source, masks: Mapping[str, Array]) -> Buffers:
    """The buffers of `old`, with the values of `new` at the `chosen` paths, within their masks."""
    part = old.layout.subset(chosen)
    before = regroup(part, old)
    after = tuple(map(split_like, regroup(part, new, dtypes=[x.dtype for x in before]), before))
    flags = _in_buffers(Source(part, before), [masks[path] for path in part.paths])
    after = tuple(map(jnp.where, flags, after, before))
    return regroup(old.layout, (part, after), old)


def _in_buffers(like: Source, masks: list[Array]) -> list[Array]:
    """A mask for each buffer, from one for each path."""
    is_one_flag = all(mask is masks[0] and not jnp.ndim(mask) for mask in masks)
    if is_one_flag:
        return masks[: len(like.buffers)]
    shapes = [found.shape for found in like.layout.describe(like.buffers)]
    full = list(map(jnp.broadcast_to, masks, shapes))
    return list(map(split_like, regroup(like.layout, (like.layout.unpacked(), full)), like.buffers))


def _find_owners(
    resolved: ResolvedRules,
    opt_state: AnyOptState,
    selected: TypesByPath,
    whole_leaves: bool,
    keep_count: bool,
) -> dict[str, str]:
    """For each path of `opt_state` that is to be reset, the parameter whose mask it takes."""
    table = resolved.state_table(opt_state)
    owners = {f"{RESIDUAL}/{path}": path for path in selected}
    for link in table.links:
        rule = resolved.by_index[link.rule]
        sharing = rule.layout.paths if link.is_opaque else link.by_parameter.keys()
        touched = [parameter for parameter in sharing if parameter in selected]
        if not touched:
            continue
        own = {path: p for p in touched for path in link.by_parameter.get(p, {}).values()}
        if not whole_leaves:
            _check_elementwise(table, own, selected)
        is_whole = whole_leaves and len(touched) == len(sharing)
        shared = _shared_to_reset(table, link, touched, is_whole, keep_count)
        owners |= own | dict.fromkeys(shared, touched[0])
    return owners


def _shared_to_reset(
    table: StateTable, link: Link, touched: list[str], is_whole: bool, keep_count: bool
) -> list[str]:
    """The paths that the leaves of `link` share, and that are reset with the `touched` ones."""
    if link.is_opaque and not is_whole:
        headline = f"{WHAT}: '{shorten(link.prefix)}' does not keep these leaves' state by path."
        remedy = "Give them a rule of their own, and reset all of it."
        raise StructureError(listing(headline, touched, remedy))
    paths = list(link.shared.values())
    if keep_count:  # That keeps the scalars. The arrays of an opaque link are its moments.
        return [path for path in paths if link.is_opaque and table.entries[path].type.shape]
    if paths and not is_whole:
        headline = (
            f"{WHAT}: this resets only part of a rule, all of which shares "
            f"{some(list(link.shared))} in '{shorten(link.prefix)}'. {OLD_COUNT}"
        )
        raise ArgumentError(listing(headline, touched, EXACT_WAYS))
    return paths


def _check_elementwise(table: StateTable, owners: dict[str, str], selected: TypesByPath) -> None:
    """Raise unless a parameter's mask fits its state, which may have more leading axes."""
    rows = []
    for path, parameter in owners.items():
        shape = table.entries[path].type.shape
        needed = selected[parameter].shape
        if needed and shape[-len(needed) :] != needed:
            rows.append((path, f"has shape {shape}, and its parameter {needed}"))
    if rows:
        headline = f"{WHAT}: mask= picks elements, but this state is not kept for each element."
        raise StructureError(listing(headline, rows, "Reset whole leaves, without a mask tree."))
