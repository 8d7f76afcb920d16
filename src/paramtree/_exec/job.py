"""The executor: it picks the buffers of some trees, runs a body on them, and puts them back."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import Any

import jax
from jax.sharding import NamedSharding, Sharding

from paramtree._base.arrays import PyTree
from paramtree._base.devices import ambient_settings
from paramtree._base.errors import ParamtreeError
from paramtree._base.offload import is_offloaded
from paramtree._base.shardings import Shardings, are_together, with_leading
from paramtree._base.tracing import tracing
from paramtree._exec import program
from paramtree._exec.device_sets import Merge, ProgramPerDeviceSet
from paramtree._exec.flat import Flat
from paramtree._exec.guards import Call, Guard, explain, guard_for, on_device
from paramtree._exec.program import Body, Program
from paramtree._layout.layout import Cover


@dataclass(slots=True)
class _Plan:
    """What follows from the shardings of a call."""

    run: Callable[..., Any]
    guard: Guard | None = None  # Where JAX's own refusal of a bad buffer would come too late.
    sharding: Sharding | None = None  # Of the first written buffer, if the results may inherit it.

    def keeps_shardings(self, first_result: jax.Array) -> bool:
        """A mesh in the context or in `traced` can take uncommitted buffers away, all together."""
        found = first_result.sharding
        if found is not self.sharding and found != self.sharding:
            return False
        self.sharding = found  # The next result has this very object, which compares faster.
        return True


class Job:
    """Work on the buffers of some trees, planned for their layouts.

    Each new buffer has the devices, the sharding and the memory kind of the one that it replaces,
    and only those are donated. The body checks shapes and dtypes while JAX traces it, and so at no
    cost on a repeated call.

    Args:
        what: The public function, for errors.
        body: The work.
        written: What it takes of each tree that it rewrites.
        read: What it takes of each other tree.
        has_user_code: It then runs on one set of devices. Otherwise `traced` is a tuple of scalars.
        merge: For a reduction, whose result is a dict: joins the values of two sets of devices.
        by_parts: For cuts and joins, which cannot be split by devices. It is a form of `body` that
            runs uncompiled, and gets as `traced` the `place` for `regroup`.
        is_long: Use `by_parts` on one set of devices too.
        lead: How many more leading axes the new buffers have.
    """

    def __init__(
        self,
        what: str,
        body: Body,
        written: Sequence[Cover] = (),
        read: Sequence[Cover] = (),
        *,
        has_user_code: bool = False,
        merge: Merge | None = None,
        by_parts: Body | None = None,
        is_long: bool = False,
        lead: int = 0,
    ) -> None:
        self._what, self._covers, self._n_written = what, [*written, *read], len(written)
        self._partial = [(i, cover) for i, cover in enumerate(self._covers) if not cover.whole]
        body = program.keep_placement(body, has_user_code=has_user_code)
        self._inline = _Plan(jax.jit(body, static_argnums=3))
        self._last: tuple[Any, _Plan] = (None, self._inline)
        layouts = [cover.layout for cover in self._covers]

        # It does not refer to `self`, so a job that holds users' arrays is freed at once.
        @lru_cache(16)
        def plan(shardings: Sequence[Shardings], donate: bool, settings: Hashable) -> _Plan:
            everything, old = [*chain(*shardings)], [*chain(*shardings[: len(written)])]
            wanted = [tuple(with_leading(s, lead) for s in t) for t in shardings[: len(written)]]
            first = old[0] if old and wanted[0] and not lead and are_together(old) else None
            is_apart = not has_user_code and not are_together(everything)
            anchor = everything[0] if everything and not has_user_code else None
            on_mesh = any(isinstance(s, NamedSharding) for s in everything)
            guard = guard_for(on_mesh=on_mesh, donates=donate and bool(wanted and wanted[0]))
            if by_parts is not None and (is_apart or is_long):
                place = None if is_apart or any(map(is_offloaded, everything)) else anchor
                return _Plan(lambda w, r, _, static: by_parts(w, r, place, static), guard, first)
            if not is_apart:
                return _Plan(Program(body, wanted, anchor, donate=donate), guard, first)
            leading = (wanted or shardings)[0]
            apart = ProgramPerDeviceSet(body, layouts, leading, donate=donate, merge=merge)
            return _Plan(apart, Guard(), first)

        self._plan = plan

    def __call__(
        self,
        trees: Sequence[Flat[Any]],
        traced: PyTree = (),
        static: Hashable = None,
        *,
        donate: bool = False,
    ) -> list[Any]:
        """The new written trees, and then the body's result. `trees` has the written ones first."""
        if tracing():
            trees, plan, donate = self._on_device(trees), self._inline, False
        else:
            (last, plan), situation = self._last, _situation(trees, donate)
            if situation != last:
                trees = self._on_device(trees)
                shardings, *rest = situation = _situation(trees, donate)
                picked = (cover.pick(s) for cover, s in zip(self._covers, shardings, strict=True))
                plan = self._plan(tuple(picked), *rest)
            # Also where it is equal: the next call's shardings are most likely these objects.
            self._last = situation, plan
        buffers, n = [tree.buffers for tree in trees], self._n_written
        for i, cover in self._partial:
            buffers[i] = cover.pick(buffers[i])
        if donate and hasattr(trees[0].rebuild, "check"):  # Afterwards the tree would be lost.
            trees[0].rebuild.check()
        if plan.guard is not None:
            plan.guard.check(Call(self._what, self._covers, buffers, traced, n * donate))
        try:
            new, result = plan.run(buffers[:n], buffers[n:], traced, static)
        except (ValueError, RuntimeError) as error:
            if not isinstance(error, ParamtreeError) and not tracing():
                explain(error, Call(self._what, self._covers, buffers, traced, n * donate))
            raise
        if plan.guard is not None:
            plan.guard.note(new)
        kept, results = plan.sharding is not None and plan.keeps_shardings(new[0][0]), []
        for i, column in enumerate(new):
            tree, cover = trees[i], self._covers[i]
            column = column if cover.whole else cover.put(tree.buffers, column)
            results.append(tree.rebuild(column, tree if kept else None))
        results.append(result)
        return results

    def _on_device(self, trees: Sequence[Flat[Any]]) -> list[Flat[Any]]:
        def bring(cover: Cover, tree: Flat[Any]) -> Flat[Any]:
            picked = on_device(cover.names, cover.pick(tree.buffers))
            return tree.with_buffers(cover.put(tree.buffers, picked))

        return list(map(bring, self._covers, trees))


def _situation(trees: Sequence[Flat[Any]], donate: bool) -> tuple[Any, ...]:
    """All that a plan depends on. Shardings compare quickly where they are the same objects."""
    return [tree.shardings or tree.read_shardings() for tree in trees], donate, ambient_settings()
