"""Selector functions that are asked while JAX traces, where no cache sees their answers."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from paramtree._layout.layout import Layout
from paramtree._layout.masks import Mask
from paramtree._layout.selectors import Selector, holds_function, resolve


class _Asked(NamedTuple):
    layout: Layout
    selector: Selector
    what: str
    first_answer: Mask


class SelectorLog:
    """What one program's traces have asked, so that each call can ask it again."""

    def __init__(self) -> None:
        self._asked: list[_Asked] = []

    @contextmanager
    def recording(self) -> Iterator[None]:
        token = _recorder.set(self._asked)
        try:
            yield
        finally:
            _recorder.reset(token)

    def changes(self) -> tuple[tuple[int, Mask], ...]:
        """The answers that are no longer the first ones: a key for the program that fits them."""
        if not self._asked:
            return ()
        answers = (resolve(q.layout, q.selector, q.what) for q in self._asked)
        return tuple((i, a) for i, a in enumerate(answers) if a != self._asked[i].first_answer)


_recorder: ContextVar[list[_Asked] | None] = ContextVar("paramtree questions", default=None)


def resolve_and_log(layout: Layout, selector: Selector, what: str) -> Mask:
    """`resolve`, for code that runs inside someone else's program."""
    answer, asked = resolve(layout, selector, what), _recorder.get()
    if asked is None or not holds_function(selector):
        return answer
    if not any((q.layout, q.selector) == (layout, selector) for q in asked):
        asked.append(_Asked(layout, selector, what, answer))
    return answer
