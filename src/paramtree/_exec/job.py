"""The executor: it picks the buffers of some trees, runs a body on them, and puts them back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import chain
from operator import attrgetter
from typing import Any

import jax
from jax.sharding import NamedSharding

from paramtree._base.axes import split_like
from paramtree._base.devices import home_of, in_device_memory, in_memory_of, tracing, with_leading
from paramtree._base.errors import ParamtreeError
from paramtree._exec.guards import Call, Guard, explain, guard_for, on_device
from paramtree._exec.operand import Operand, Part, Shardings
from paramtree._exec.route import Route, route
from paramtree._exec.runners import Columns, Inline, OneProgram, Runner, StepByStep

# `(written, read, extra, static) -> (new written, result)`, with a tuple of buffers for each tree.
Body = Callable[[Columns, Columns, Any, Any], tuple[Columns, Any]]

_buffers = attrgetter("buffers")


@dataclass(slots=True)
class _Plan:
    """What follows from the shardings of a call."""

    run: Runner
    guard: Guard | None = None  # Where JAX's own refusal of a bad buffer would come too late.
    sharding: Any = None  # Of the first written buffer, if they are all on one set of devices.

    def keeps_shardings(self, first_result: Any) -> bool:
        """A mesh in the context or in `extra` can take uncommitted buffers away, all together."""
        found = first_result.sharding
        if found is not self.sharding and found != self.sharding:
            return False
        self.sharding = found  # The next result has this very object, which compares faster.
        return True


class Job:
    """Work on the buffers of some trees, planned for their layouts.

    Each new buffer has the devices, the sharding and the memory kind of the one that it replaces,
    and only those are donated. The body checks shapes and dtypes before it computes: while JAX
    traces it or its steps are recorded, and so at no cost on a repeated call.

    Args:
        what: The public function, for errors.
        body: The work. Its result may be anything, such as a reduction. `static` is hashable.
        written: What it takes of each tree that it rewrites.
        read: What it takes of each other tree.
        leaves: How many leaves the body handles one by one, if it is built from `steps` and
            `regroup` alone and `extra` is a tuple of scalars. Without it, it is always one program.
        lead: How many more leading axes the new buffers have.
    """

    def __init__(
        self,
        what: str,
        body: Body,
        written: Sequence[Part] = (),
        read: Sequence[Part] = (),
        *,
        leaves: int | None = None,
        lead: int = 0,
    ) -> None:
        self._what, self._parts, self._n_written = what, [*written, *read], len(written)
        self._names = [name for part in self._parts for name in part.names]
        self._partial = [(i, p.picks) for i, p in enumerate(self._parts) if not p.picks.whole]
        traced = _as_traced(body, leaves is not None)
        self._inline = _Plan(Inline(traced))
        self._plan = lru_cache(16)(partial(_plan, body, traced, len(written), leaves, lead))
        self._last: tuple[Any, _Plan] = (None, self._inline)

    def __call__(
        self,
        trees: Sequence[Operand[Any]],
        extra: Any = (),
        static: Any = None,
        donate: bool = False,
    ) -> list[Any]:
        """The new written trees, and then the body's result. `trees` has the written ones first."""
        if tracing():
            trees, plan, donate = self._on_device(trees), self._inline, False
        else:
            (last, plan), situation = self._last, _situation(trees, donate)
            if situation != last:
                trees = self._on_device(trees)
                situation = _situation(trees, donate)
                plan = self._plan_for(*situation)
            # Also where it is equal: the next call's shardings are most likely these objects.
            self._last = situation, plan
        buffers, n = list(map(_buffers, trees)), self._n_written
        for i, picks in self._partial:
            buffers[i] = picks.pick(buffers[i])
        if plan.guard is not None:
            plan.guard.check(self._call(buffers, extra, donate))
        try:
            new, result = plan.run(buffers[:n], buffers[n:], extra, static, trees)
        except (ValueError, RuntimeError) as error:
            if not isinstance(error, ParamtreeError) and not tracing():
                explain(error, self._call(buffers, extra, donate))
            raise
        if plan.guard is not None:
            plan.guard.note(new)
        kept = plan.sharding is not None and plan.keeps_shardings(new[0][0])
        results = []
        for i, own in enumerate(new):
            tree, picks = trees[i], self._parts[i].picks
            own = own if picks.whole else picks.put(tree.buffers, own)
            results.append(tree.rebuild(own, tree if kept else None))
        results.append(result)
        return results

    def _on_device(self, trees: Sequence[Operand[Any]]) -> list[Operand[Any]]:
        return [
            Operand(
                picks.put(tree.buffers, on_device(names, picks.pick(tree.buffers))), tree.rebuild
            )
            for (picks, names), tree in zip(self._parts, trees, strict=True)
        ]

    def _plan_for(self, shardings: Sequence[Shardings], *settings: Any) -> _Plan:
        picked = (part.picks.pick(own) for part, own in zip(self._parts, shardings, strict=True))
        return self._plan(tuple(picked), *settings)

    def _call(self, buffers: Columns, extra: Any, donate: bool) -> Call:
        others = [x for x in jax.tree.leaves(extra) if isinstance(x, jax.Array)]
        donated = sum(map(len, buffers[: self._n_written])) if donate else 0
        return Call(self._what, self._names, [*chain(*buffers, others)], donated)


def _situation(trees: Sequence[Operand[Any]], donate: bool) -> tuple[Any, ...]:
    """All that a plan depends on. Shardings compare quickly where they are the same objects."""
    shardings = [tree.shardings or tree.read_shardings() for tree in trees]
    return shardings, donate, jax.default_device.value, jax.enable_x64.value


def _plan(
    body: Body,
    traced: Body,
    n_written: int,
    leaves: int | None,
    lead: int,
    shardings: Sequence[Shardings],
    donate: bool,
    *settings: Any,
) -> _Plan:
    """JAX's `settings` only tell cache entries apart."""
    everything, old = [*chain(*shardings)], [*chain(*shardings[:n_written])]
    wanted = [tuple(with_leading(s, lead) for s in own) for own in shardings[:n_written]]
    together = len(set(map(home_of, old))) == 1
    first = old[0] if together and wanted[0] and not lead else None
    in_steps = route(False, everything, leaves) is Route.STEP_BY_STEP
    on_mesh = any(isinstance(s, NamedSharding) for s in everything)
    guard = guard_for(in_steps, on_mesh, donate and bool(wanted and wanted[0]))
    if in_steps:
        return _Plan(StepByStep(body, wanted, donate), guard, first)
    anchor = everything[0] if everything and leaves is not None else None
    return _Plan(OneProgram(traced, wanted, anchor, donate), guard, first)


def _as_traced(body: Body, with_extra: bool) -> Body:
    """`body`, whose new buffers have the Explicit axes and the memory of the old ones."""

    def like(x: Any, old: Any) -> Any:
        return in_memory_of(split_like(x, old), old)

    def run(written: Columns, read: Columns, extra: Any, static: Any) -> tuple[Columns, Any]:
        extra = in_device_memory(extra) if with_extra else extra
        new, result = body(in_device_memory(written), in_device_memory(read), extra, static)
        return [tuple(map(like, own, old)) for own, old in zip(new, written, strict=True)], result

    return run
