"""Work that runs step by step is planned once: its calls are recorded, and later replayed."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax

from paramtree._layout.layout import getter


class _Reference(NamedTuple):
    """A pytree whose leaves are found among all the arrays so far."""

    pick: Callable[[list[Any]], Any]
    treedef: Any

    def find(self, values: list[Any]) -> Any:
        return self.treedef.unflatten(self.pick(values))


class Tape:
    """The calls that a function makes through `call`. It holds no array but constants."""

    def __init__(self, donate: bool) -> None:
        self.donate, self.can_replay = donate, False
        self._calls: list[tuple[Callable[..., Any], _Reference]] = []
        self._values: list[Any] = []
        self._positions: dict[int, int] = {}

    def record(self, fn: Callable[[], Any], inputs: list[Any]) -> Any:
        """`fn()`, which computes from the arrays `inputs` through `call` alone."""
        self._add(inputs)
        # Where one array stands twice, nothing tells which of its two places a call means.
        self.can_replay = len(self._positions) == len(inputs)
        token = recording.set(self)
        try:
            result = fn()
            self._result = self._refer(result)
            return result
        finally:
            recording.reset(token)
            self._values, self._positions = [], {}

    def call(self, program: Callable[..., Any], *args: Any) -> Any:
        self._calls.append((program, self._refer(args)))
        result = program(*args)
        self._add(jax.tree.leaves(result))
        return result

    def constant(self, x: jax.Array) -> jax.Array:
        """`x`, such as an index, which every replay uses again."""
        self.call(lambda: x)
        return x

    def replay(self, inputs: list[Any]) -> Any:
        values = list(inputs)
        for program, args in self._calls:
            result = program(*args.find(values))
            values += jax.tree.leaves(result)
        return self._result.find(values)

    def _add(self, values: list[Any]) -> None:
        for x in values:
            self._positions[id(x)] = len(self._values)
            self._values.append(x)

    def _refer(self, tree: Any) -> _Reference:
        leaves, treedef = jax.tree.flatten(tree)
        if any(id(x) not in self._positions for x in leaves):
            raise AssertionError("A value was computed outside a step, so a replay would be stale.")
        return _Reference(getter([self._positions[id(x)] for x in leaves]), treedef)


recording: ContextVar[Tape | None] = ContextVar("paramtree tape", default=None)
