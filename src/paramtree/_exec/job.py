"""What all jobs do: pick the buffers of some trees, run a program on them, and put them back."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import jax
from jax.sharding import NamedSharding, Sharding

from paramtree._base.arrays import Array, PyTree
from paramtree._base.devices import jax_options
from paramtree._base.shardings import Shardings, are_together
from paramtree._base.tracing import tracing
from paramtree._exec.flat import AnyFlat
from paramtree._exec.guards import Call, Guard, check_usable, guard_for, on_device
from paramtree._exec.program import Body, is_from_body
from paramtree._layout.layout import Cover

_MOST_PLANS = 16


class Situation(NamedTuple):
    """Where the buffers of a call are, and whether it donates. A job has one plan for each."""

    written: tuple[Shardings, ...]
    read: tuple[Shardings, ...]
    donate: bool
    options: Hashable  # JAX's, which only tell plans apart.

    @property
    def shardings(self) -> Shardings:
        return [*chain(*self.written, *self.read)]

    @property
    def anchor(self) -> Sharding | None:
        """The first sharding, which says where a program of our own runs."""
        return next(iter(self.shardings), None)

    @property
    def writes(self) -> bool:
        """Whether the call replaces any buffer of its first tree."""
        return bool(self.written and self.written[0])

    def guard(self) -> Guard | None:
        """The guard that a single program needs here."""
        on_mesh = any(isinstance(sharding, NamedSharding) for sharding in self.shardings)
        return guard_for(on_mesh=on_mesh, donates=self.donate and self.writes)

    def kept_sharding(self) -> Sharding | None:
        """The first written buffer's, if all written buffers are on one set of devices."""
        written = [*chain(*self.written)]
        return written[0] if self.writes and are_together(written) else None


@dataclass(slots=True)
class Plan:
    """How a job runs in one situation."""

    run: Body
    guard: Guard | None = None  # Where JAX's own refusal of a bad buffer would come too late.
    # If the first new buffer has this sharding, all of them have the shardings of the old ones.
    kept_sharding: Sharding | None = None

    def keeps_shardings(self, first: Array) -> bool:
        """A mesh in the context or among the operands may take all uncommitted buffers away."""
        found = first.sharding
        if found is not self.kept_sharding and found != self.kept_sharding:
            return False
        self.kept_sharding = found  # The next result has this very object, which compares faster.
        return True


class Job:
    """Work on the buffers of some trees, planned for their layouts. `jobs.py` has its kinds.

    Each new buffer has the devices, the sharding and the memory kind of the one that it replaces,
    and only those are donated. The body checks shapes and dtypes while JAX traces it, so a repeated
    call pays for no check.

    Args:
        what: The public function, for errors.
        body: The work. Inside a JAX transform, it joins the caller's trace.
        written: What the job takes of each tree that it rewrites.
        read: What it takes of each other tree.
    """

    def __init__(
        self, what: str, body: Body, written: Sequence[Cover], read: Sequence[Cover]
    ) -> None:
        self._what = what
        self._body = body
        self._covers = [*written, *read]
        self._n_written = len(written)
        self._partial_covers = [(n, c) for n, c in enumerate(self._covers) if not c.whole]
        self._inline = Plan(jax.jit(body, static_argnums=3))
        self._plans: dict[Situation, Plan] = {}
        # Hashing shardings is slow, and comparing the same objects is quick. So the last call's
        # are tried first. It is one attribute, since threads may share a job.
        self._last: tuple[object, Plan] = (None, self._inline)

    def _plan(self, situation: Situation) -> Plan:
        """Choose the programs. A plan that referred to `self` would make a cycle, and leak."""
        raise NotImplementedError

    def _explain(self, call: Call) -> None:
        """Raise our own error for a call that JAX has refused, if the cause is a known one."""
        check_usable(call)

    def _run(
        self, trees: Sequence[AnyFlat], operands: PyTree, static: Hashable, donate: bool
    ) -> list[Any]:
        """The new written trees, and then the body's result.

        Args:
            trees: The written ones, and then the others.
            operands: The body's other arguments, which JAX traces.
            static: Its hashable argument, for which it is traced anew.
            donate: Whether to reuse the memory of the written buffers.
        """
        if tracing():
            trees = self._on_device(trees)
            plan = self._inline
            donate = False
        else:
            key = [tree.shardings() for tree in trees], donate, jax_options()
            last_key, plan = self._last
            if key != last_key:
                trees = self._on_device(trees)
                key = [tree.shardings() for tree in trees], donate, jax_options()
                plan = self._find_plan(trees, donate)
            self._last = key, plan  # Even if equal: the next call most likely has these objects.

        columns = [tree.buffers for tree in trees]
        for n, cover in self._partial_covers:
            columns[n] = cover.pick(columns[n])
        written = columns[: self._n_written]
        if donate:
            trees[0].builder.check()
        if plan.guard is not None:
            plan.guard.check(
                Call(self._what, self._covers, columns, operands, len(written) * donate)
            )

        # A call that fails while it runs has already deleted its donated buffers. One of them tells
        # that from a call that JAX has refused because they were deleted before.
        witness = written[0][0] if donate and written[0] else None
        was_alive = witness is not None and not witness.is_deleted()
        try:
            new, result = plan.run(written, columns[self._n_written :], operands, static)
        except (ValueError, RuntimeError) as error:
            has_run = was_alive and witness is not None and witness.is_deleted()
            if not has_run and not tracing() and not is_from_body(error):
                self._explain(
                    Call(self._what, self._covers, columns, operands, len(written) * donate)
                )
            raise

        if plan.guard is not None:
            plan.guard.note(new)
        is_kept = plan.kept_sharding is not None and plan.keeps_shardings(new[0][0])
        results = []
        for n, column in enumerate(new):
            tree = trees[n]
            cover = self._covers[n]
            buffers = tuple(column) if cover.whole else cover.put(tree.buffers, column)
            results.append(tree.builder.build(buffers, tree if is_kept else None))
        results.append(result)
        return results

    def _find_plan(self, trees: Sequence[AnyFlat], donate: bool) -> Plan:
        pairs = zip(self._covers, trees, strict=True)
        taken = tuple(cover.pick(tree.shardings()) for cover, tree in pairs)
        n = self._n_written
        situation = Situation(taken[:n], taken[n:], donate, jax_options())
        plan = self._plans.get(situation)
        if plan is None:
            if len(self._plans) >= _MOST_PLANS:
                self._plans = {}
            plan = self._plans[situation] = self._plan(situation)
        return plan

    def _on_device(self, trees: Sequence[AnyFlat]) -> list[AnyFlat]:
        """Make JAX arrays of the buffers that the job takes. The others stay as they are."""
        moved = []
        for cover, tree in zip(self._covers, trees, strict=True):
            taken = on_device(cover.names, cover.pick(tree.buffers))
            moved.append(tree.with_buffers(cover.put(tree.buffers, taken)))
        return moved
