"""The four kinds of job. They differ in what their bodies take, and in the programs they run."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, TypeVar

from jax.sharding import Sharding

from paramtree._base.arrays import Array, PyTree
from paramtree._base.offload import is_offloaded
from paramtree._base.shardings import are_together
from paramtree._exec.device_sets import EQUAL_PATHS, Merge, Partners, ProgramPerDeviceSet
from paramtree._exec.flat import AnyFlat, Flat
from paramtree._exec.guards import Call, Guard, check_together
from paramtree._exec.job import Job, Plan, Situation
from paramtree._exec.program import (
    Columns,
    Outputs,
    Program,
    Scalars,
    compile_body,
    keep_placement,
    with_operands_on_device,
)
from paramtree._layout.layout import Buffers, Cover

T = TypeVar("T")
S = TypeVar("S")


class UpdateBody(Protocol):
    def __call__(
        self, old: Buffers, sources: Columns, scalars: Scalars, static: Any, /
    ) -> tuple[Buffers, PyTree]:
        """The target's new buffers, and any small result.

        It combines a leaf only with its partners.
        """


class UpdateJob(Job):
    """Rewrites one tree, alone or from others. Each buffer is computed on the devices it is on.

    Args:
        what: The public function, for errors.
        body: The work.
        target: What it rewrites of the first tree.
        sources: What it reads of each other tree.
        resplit: Where the new buffers have other leading axes, from the sharding of an old one to
            that of the new one. On Explicit axes, the body has to give them that itself.
        partners: Which leaves the body combines, if not those of one path.
    """

    def __init__(
        self,
        what: str,
        body: UpdateBody,
        target: Cover,
        sources: Sequence[Cover] = (),
        *,
        resplit: Callable[[Sharding], Sharding] | None = None,
        partners: Partners = EQUAL_PATHS,
    ) -> None:
        def update(written: Columns, read: Columns, scalars: Scalars, static: Hashable) -> Outputs:
            new, result = body(written[0], read, scalars, static)
            return [new], result

        placed = keep_placement(with_operands_on_device(update), keep_split=resplit is None)
        super().__init__(what, placed, [target], sources)
        self._resplit = resplit
        self._partners = partners

    def __call__(
        self,
        target: Flat[T],
        sources: Sequence[AnyFlat] = (),
        scalars: Scalars = (),
        static: Hashable = None,
        *,
        donate: bool = False,
    ) -> tuple[T, PyTree]:
        new, result = self._run((target, *sources), scalars, static, donate)
        return new, result

    def _plan(self, situation: Situation) -> Plan:
        (wanted,) = situation.written
        kept = situation.kept_sharding()
        if self._resplit is not None:
            wanted = tuple(map(self._resplit, wanted))
            kept = None
        if are_together(situation.shardings):
            program = Program(self._body, [wanted], situation.anchor, donate=situation.donate)
            return Plan(program, situation.guard(), kept)
        layouts = [cover.layout for cover in self._covers]
        programs = ProgramPerDeviceSet(
            self._body, layouts, wanted, self._partners, donate=situation.donate
        )
        return Plan(programs, Guard(), kept)


ReductionBody = Callable[[Columns, Any], dict[str, Array]]


class ReductionJob(Job):
    """Computes named values from some trees, and writes none.

    Args:
        what: The public function, for errors.
        body: From the trees' buffers and a static argument to the values. It runs once for each
            set of devices, and leaves out the buffers that are not `present` there.
        read: What it takes of each tree.
        merge: Joins the values of one name from two sets of devices.
    """

    def __init__(self, what: str, body: ReductionBody, read: Sequence[Cover], merge: Merge) -> None:
        def reduce(written: Columns, read: Columns, scalars: Scalars, static: Hashable) -> Outputs:
            return [], body(read, static)

        super().__init__(what, keep_placement(reduce), [], read)
        self._merge = merge

    def __call__(self, trees: Sequence[AnyFlat], static: Hashable = None) -> dict[str, Array]:
        values: dict[str, Array] = self._run(trees, (), static, False).pop()
        return values

    def _plan(self, situation: Situation) -> Plan:
        if are_together(situation.shardings):
            return Plan(Program(self._body, [], situation.anchor, donate=False), situation.guard())
        layouts = [cover.layout for cover in self._covers]
        programs = ProgramPerDeviceSet(
            self._body, layouts, situation.read[0], EQUAL_PATHS, merge=self._merge
        )
        return Plan(programs, Guard())


class StepBody(Protocol):
    def __call__(
        self, params: Buffers, state: Buffers, read: Columns, arguments: PyTree, static: Any, /
    ) -> tuple[Buffers, Buffers, PyTree]:
        """The new buffers of the parameters and of their state, and any other result."""


class StepJob(Job):
    """Rewrites parameters and their optimizer state, and runs users' code to do so.

    That code may combine any leaves, so a step is always one program, and JAX says where it runs.

    Args:
        what: The public function, for errors.
        body: The work. Its `arguments` are the user's, and reach it as they are.
        params: What it rewrites of the parameters.
        state: The leaves of the state.
        read: What it takes of each other tree.
    """

    def __init__(
        self, what: str, body: StepBody, params: Cover, state: Cover, read: Sequence[Cover]
    ) -> None:
        def step(written: Columns, read: Columns, arguments: PyTree, static: Hashable) -> Outputs:
            old_params, old_state = written
            new_params, new_state, result = body(old_params, old_state, read, arguments, static)
            return [new_params, new_state], result

        super().__init__(what, keep_placement(step), [params, state], read)

    def __call__(
        self,
        params: Flat[T],
        state: Flat[S],
        read: Sequence[AnyFlat],
        arguments: PyTree,
        static: Hashable = None,
        *,
        donate: bool = False,
    ) -> tuple[T, S, PyTree]:
        new_params, new_state, result = self._run((params, state, *read), arguments, static, donate)
        return new_params, new_state, result

    def _plan(self, situation: Situation) -> Plan:
        # With `keep_unused`, JAX 0.12 would hold on to what the user's function closes over.
        program = compile_body(
            self._body, situation.written, donate=situation.donate, keep_unused=False
        )
        return Plan(program, situation.guard(), situation.kept_sharding())

    def _explain(self, call: Call) -> None:
        super()._explain(call)
        check_together(call)


class RegroupBody(Protocol):
    def __call__(
        self, written: Columns, read: Columns, static: Any, place: Sharding | None, /
    ) -> Outputs:
        """Cut and join buffers with `regroup`, which takes the `place`."""


class RegroupJob(Job):
    """Cuts and joins buffers. A join mixes leaves, so it cannot be split by sets of devices.

    Args:
        what: The public function, for errors.
        body: The work, as one program.
        in_parts: The same work, uncompiled. `regroup` then runs a program for each of its parts.
        written: What it takes of each tree that it rewrites.
        read: What it takes of each other tree.
        is_long: Whether one program would take too long to compile, even on one set of devices.
    """

    def __init__(
        self,
        what: str,
        body: RegroupBody,
        in_parts: RegroupBody,
        written: Sequence[Cover],
        read: Sequence[Cover],
        *,
        is_long: bool,
    ) -> None:
        def whole(written: Columns, read: Columns, scalars: Scalars, static: Hashable) -> Outputs:
            return body(written, read, static, None)

        super().__init__(what, keep_placement(whole), written, read)
        self._in_parts = in_parts
        self._is_long = is_long

    def __call__(self, trees: Sequence[AnyFlat], static: Hashable = None) -> list[Any]:
        """The new written trees, and then the body's result."""
        return self._run(trees, (), static, False)

    def _plan(self, situation: Situation) -> Plan:
        is_together = are_together(situation.shardings)
        if is_together and not self._is_long:
            program = Program(self._body, situation.written, situation.anchor, donate=False)
            return Plan(program, situation.guard(), situation.kept_sharding())
        in_one_place = is_together and not any(map(is_offloaded, situation.shardings))
        place = situation.anchor if in_one_place else None
        in_parts = self._in_parts

        def run(written: Columns, read: Columns, scalars: Scalars, static: Hashable) -> Outputs:
            return in_parts(written, read, static, place)

        return Plan(run, situation.guard(), situation.kept_sharding())
