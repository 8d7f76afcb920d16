"""Stages 2 to 4 on a smaller state, in which each table has only the rows that were looked up."""

from collections.abc import Mapping
from dataclasses import replace

import jax.numpy as jnp

from paramtree._base.arrays import Array, PyTree, shape_of
from paramtree._base.axes import align_leading
from paramtree._base.dtypes import widen
from paramtree._base.errors import ArgumentError
from paramtree._base.messages import listing
from paramtree._base.rows import Rows, look_up, write_rows
from paramtree._exec.regroup import Source, regroup
from paramtree._layout.layout import Layout
from paramtree._layout.masks import both, complement, mask_of
from paramtree._layout.pairing import TypesByPath, types_by_path
from paramtree._train.rules import ResolvedRules
from paramtree._train.sparse.distinct import sum_equal_ids
from paramtree._train.sparse.tables import WAY_OUT, check_masks
from paramtree._train.step.stages import take_step
from paramtree._train.step.values import Reduced, Report, StepState
from paramtree._tree.state_table import OPT_STATE, Kind, flatten_opt_state
from paramtree._tree.structure import structure_of
from paramtree._update.limits import fit_on_host


def take_sparse_step(
    resolved: ResolvedRules, tables: Layout, before: StepState, reduced: Reduced
) -> tuple[StepState, Report]:
    """As `take_step`. In `resolved`, each of `tables` has a buffer of its own."""
    _check_not_written(tables, reduced)
    types = types_by_path(*before.params, before.params.layout.paths_in(tables))
    gradients = {
        path: sum_equal_ids(reduced.rows[path], table.shape[0]) for path, table in types.items()
    }
    ids = {path: rows.ids for path, rows in gradients.items()}
    state = flatten_opt_state(before.opt_state)
    ids_of_state = {
        path: ids[entry.parameter]
        for path, entry in resolved.state_table(before.opt_state).entries.items()
        if entry.kind is Kind.PER_PARAMETER
        and entry.parameter in ids
        and entry.type.shape == types[entry.parameter].shape
    }

    params = _Cut(before.params, ids)
    check_masks(resolved, tables, before.params, params.small)
    moments = _Cut(state.source, ids_of_state)
    nodes = structure_of({OPT_STATE: before.opt_state}, state).apart(ids_of_state)
    small_state = nodes.fill(regroup(nodes.layout, moments.small))[OPT_STATE]
    sums = Source(tables, [gradients[path].values for path in tables.paths])
    gradient = Source(resolved.trained, regroup(resolved.trained, sums, reduced.gradient))
    after, report = take_step(
        _with_rows_of_bounds(resolved, types, ids),
        StepState(params.small, small_state, before.step),
        reduced._replace(gradient=gradient),
    )

    new_state: PyTree = state.rebuild(moments.put_back(flatten_opt_state(after.opt_state).source))
    new_params = Source(before.params.layout, params.put_back(after.params))
    whole = StepState(new_params, new_state[OPT_STATE], after.step)
    return whole, _without_padding(report, resolved.trained, types, gradients)


class _Cut:
    """Some buffers, and a smaller copy that has only some rows of the leaves in `ids`.

    An id past the last row is padding. It reads that row, and writes nothing.
    """

    def __init__(self, whole: Source, ids: Mapping[str, Array]) -> None:
        self._whole = whole
        self._tables = whole.layout.unpacked().subset(bytes(p in ids for p in whole.layout.paths))
        self._ids = [ids[path] for path in self._tables.paths]
        self._arrays = regroup(self._tables, whole)
        pairs = zip(self._arrays, self._ids, strict=True)
        rows = Source(self._tables, [look_up(x, index, mode="clip") for x, index in pairs])
        layout = whole.layout.apart(ids)
        self.small = Source(layout, regroup(layout, rows, whole))

    def put_back(self, small: Source) -> tuple[Array, ...]:
        """The whole buffers, with the values of a later `small`."""
        parts = zip(self._arrays, self._ids, regroup(self._tables, small), strict=True)
        written = [write_rows(x, index, rows, is_distinct=False) for x, index, rows in parts]
        return regroup(self._whole.layout, Source(self._tables, written), small)


def _check_not_written(tables: Layout, reduced: Reduced) -> None:
    written = [path for source in reduced.writes for path in source.layout.paths]
    if rows := [path for path in written if path in tables.index]:
        headline = "minimize: the loss changes these sparse tables in place, in all their rows."
        raise ArgumentError(listing(headline, rows, f"Change the rows that it looks up. {WAY_OUT}"))


def _with_rows_of_bounds(
    resolved: ResolvedRules, tables: TypesByPath, ids: Mapping[str, Array]
) -> ResolvedRules:
    """Give each table whose bound is an array a bound of its own, with the rows of that array."""
    masks = list(resolved.bound_masks)
    bounds = list(resolved.arguments.bounds)
    for n, bound in enumerate(resolved.arguments.bounds):
        for path, (shape, dtype) in tables.items():
            is_bounded = masks[n][resolved.layout.index[path]]
            if is_bounded and not callable(bound) and shape in map(shape_of, bound):
                low, high = (
                    look_up(jnp.asarray(x), ids[path], mode="clip") if shape_of(x) == shape else x
                    for x in fit_on_host(bound, widen(dtype))
                )
                alone = mask_of([resolved.layout.index[path]], len(resolved.layout.paths))
                masks[n] = both(masks[n], complement(alone))
                masks.append(alone)
                bounds.append((low, high))
    if len(bounds) == len(resolved.bound_masks):
        return resolved
    arguments = replace(resolved.arguments, bounds=tuple(bounds))
    return replace(resolved, arguments=arguments, bound_masks=masks)


def _without_padding(
    report: Report, trained: Layout, tables: TypesByPath, gradients: Mapping[str, Rows]
) -> Report:
    """Momentum and decay move the rows of the padding too, but those are never written."""

    def changes() -> tuple[Array, ...]:
        found = list(report.changes())
        for path, table in tables.items():
            n = trained.places[trained.index[path]].buffer
            is_used = gradients[path].ids < table.shape[0]
            found[n] = jnp.where(align_leading(is_used, found[n]), found[n], 0)
        return tuple(found)

    return report._replace(changes=changes)
