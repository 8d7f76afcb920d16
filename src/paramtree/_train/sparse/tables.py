"""Which leaves are tables, and whether their rules can run on some of their rows."""

from dataclasses import replace

import jax

from paramtree._base.arrays import ArrayType, shape_of
from paramtree._base.dtypes import standard_promotion, widen
from paramtree._base.errors import ArgumentError, SelectorError
from paramtree._base.messages import Row, listing, some
from paramtree._exec.regroup import Source, regroup
from paramtree._layout.layout import Layout
from paramtree._layout.masks import Mask, both, mask_of
from paramtree._layout.pairing import TypesByPath
from paramtree._layout.selectors import Selector, is_optional, resolve
from paramtree._train.rules import ResolvedRule, ResolvedRules
from paramtree._tree.params import params_of
from paramtree.optim._keywords import call_update, dummy_keywords
from paramtree.optim._transforms import info_of

WAY_OUT = "Or leave the leaf out of sparse=, and it takes the dense step."
# By the type of their states, the transformations that apply a gradient in a later step.
_LATE = {
    "MultiStepsState": "optax.MultiSteps",
    "ApplyEvery": "optax.apply_every",
    "ScheduleFreeState": "a schedule-free method",
}


def select_tables(resolved: ResolvedRules, sparse: Selector) -> Mask:
    """The trained leaves among `sparse`. A frozen table has no gradient anyway."""
    selected = resolve(resolved.layout, sparse, "minimize: sparse=")
    tables = both(selected, resolved.mask)
    if 1 not in tables and not is_optional(sparse):
        raise SelectorError(
            "minimize: sparse= selects no leaf that is trained, but only "
            f"{some(resolved.layout.subset(selected).paths)}.\n"
            "Check where= and the rules. To allow this, pass pt.match(..., optional=True)."
        )
    return tables


def with_tables_apart(resolved: ResolvedRules, tables: Layout) -> ResolvedRules:
    """The same rules for a tree in which each table has a buffer of its own."""
    layout = resolved.layout.apart(tables.index)
    if layout is resolved.layout:
        return resolved
    rules = [
        replace(rule, tree=layout, layout=rule.layout.apart(tables.index))
        for rule in resolved.rules
    ]
    return replace(resolved, layout=layout, rules=rules)


def check_tables(resolved: ResolvedRules, tables: TypesByPath) -> None:
    """Raise where a step on some rows would not give them what the dense step does."""
    if rows := [path for path, table in tables.items() if not table.shape]:
        raise ArgumentError(listing("minimize: sparse= selects these scalars.", rows, ""))
    for rule in resolved.rules:
        for path in filter(rule.layout.index.__contains__, tables):
            _check_rule(rule, path, tables[path])

    bounded: list[Row] = []
    for mask, bound in zip(resolved.bound_masks, resolved.arguments.bounds, strict=True):
        if callable(bound):
            bounded += [path for path in tables if mask[resolved.layout.index[path]]]
    if bounded:
        headline = "minimize: a function as the bound of a sparse table would see only some rows."
        raise ArgumentError(listing(headline, bounded, f"Give it (low, high). {WAY_OUT}"))


def check_masks(resolved: ResolvedRules, tables: Layout, whole: Source, small: Source) -> None:
    """Raise if a function as AdamW's mask answers otherwise for some rows than for their table."""
    for rule in resolved.rules:
        mask = info_of(rule.tx).mask
        rows = [path for path in tables.paths if path in rule.layout.index]
        if mask is None or not rows:
            continue
        with rule.view.showing():
            own = (Source(rule.layout, regroup(rule.layout, params)) for params in (whole, small))
            for_tables, for_rows = (jax.tree.leaves(mask(rule.view.show(x))) for x in own)
        if for_tables != for_rows:
            headline = "minimize: adamw's mask= goes by the number of rows of these sparse tables."
            remedy = f"Pass a selector as the mask, such as '**/kernel'. {WAY_OUT}"
            raise ArgumentError(listing(headline, rows, remedy))


def _check_rule(rule: ResolvedRule, path: str, table: ArrayType) -> None:
    def refusal(problem: str, remedy: str) -> ArgumentError:
        headline = "minimize: the rule of this sparse table cannot run on some of its rows."
        return ArgumentError(listing(headline, [(path, problem)], f"{remedy} {WAY_OUT}"))

    info = info_of(rule.tx)
    if not info.elementwise and not info.hyperparams:
        raise refusal(
            "has a transformation that may combine rows",
            "Use one from pt.optim, or wrap it: pt.optim.elementwise(optax.adagrad(0.1)).",
        )

    one_row = jax.ShapeDtypeStruct((1, *table.shape[1:]), widen(table.dtype))
    alone = rule.tree.unpacked().subset(mask_of([rule.tree.index[path]], len(rule.tree.paths)))
    if info.hyperparams:  # It is from `pt.optim`.
        shapes = [shape_of(value) for value in info.hyperparams.values()]
    else:
        probe = params_of(alone, [one_row])  # type: ignore[list-item]
        with standard_promotion():
            state = jax.eval_shape(rule.tx.init, probe)
            for node in jax.tree.leaves(state, lambda x: type(x).__name__ in _LATE):
                if late := _LATE.get(type(node).__name__):
                    raise refusal(
                        f"is under {late}, which moves a row in later steps",
                        "To accumulate gradients, pass microbatches=.",
                    )
            updates = jax.eval_shape(
                lambda x, state: call_update(rule.tx, x, state, x, dummy_keywords(x)).updates,
                probe,
                state,
            )
        shapes = list(map(shape_of, jax.tree.leaves(updates)))
    if any(len(shape) >= len(table.shape) and shape[0] != 1 for shape in shapes):
        raise refusal("has a rate or a decay for each row", "Give it one number.")
