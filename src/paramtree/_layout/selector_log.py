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
    """The selector functions that one program has called while it was traced.

    The program has their answers compiled in. Each call asks them again, or it would go on with an
    answer that has changed.
    """

    def __init__(self) -> None:
        self._asked: list[_Asked] = []

    @property
    def is_empty(self) -> bool:
        return not self._asked

    @contextmanager
    def recording(self) -> Iterator[None]:
        token = _recorder.set(self._asked)
        try:
            yield
        finally:
            _recorder.reset(token)

    def changes(self) -> tuple[tuple[int, Mask], ...]:
        """The answers that differ from the first ones: a key for the program that fits them."""
        if not self._asked:
            return ()
        changed = []
        for i, question in enumerate(self._asked):
            answer = resolve(question.layout, question.selector, question.what)
            if answer != question.first_answer:
                changed.append((i, answer))
        return tuple(changed)


_recorder: ContextVar[list[_Asked] | None] = ContextVar("paramtree questions", default=None)


def resolve_and_log(layout: Layout, selector: Selector, what: str) -> Mask:
    """`resolve`, for code that runs inside someone else's program."""
    answer = resolve(layout, selector, what)
    asked = _recorder.get()
    if asked is None or not holds_function(selector):
        return answer
    is_known = any(old.layout is layout and old.selector == selector for old in asked)
    if not is_known:
        asked.append(_Asked(layout, selector, what, answer))
    return answer
