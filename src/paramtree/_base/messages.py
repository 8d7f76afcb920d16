"""The one way in which errors and notices list paths and show users' text."""

import difflib
import logging
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

MAX_ROWS = 12
_MAX_NAME = 100
_NEIGHBOURS = 500


def notice(text: str) -> None:
    """Tell the user of something that is allowed, but is unlikely to be what they meant."""
    logging.getLogger("paramtree").warning("%s", text)


def printable(text: object) -> str:
    """Escape control characters, so that `text` stays text in a terminal."""
    text = str(text)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def shorten(text: object, limit: int = _MAX_NAME) -> str:
    """Make `text` printable, and cut its middle out where it is longer than `limit`."""
    text = printable(text)
    keep = (limit - 3) // 2
    return text if len(text) <= limit else f"{text[:keep]}...{text[-keep:]}"


def shorten_all(names: Sequence[str], limit: int = _MAX_NAME) -> list[str]:
    """Shorten each name, unless that would make two look alike."""
    short = {name: shorten(name, limit) for name in names}
    uses = Counter(short.values())
    return [short[name] if uses[short[name]] == 1 else printable(name) for name in names]


def count(n: int, noun: str, plural: str = "") -> str:
    return f"{n:,} {noun if n == 1 else plural or noun + 's'}"


Row = str | tuple[str, str | Callable[[], str]]  # A path, alone or with a remark.


def listing(headline: str, rows: Sequence[Row], remedy: str, limit: int = MAX_ROWS) -> str:
    """A message of at most one screen. A remark is a function where it is costly to make."""
    pairs = [(row, "") if isinstance(row, str) else row for row in rows[:limit]]
    texts = (text() if callable(text) else text for _, text in pairs)
    shown = list(zip(shorten_all([path for path, _ in pairs]), texts, strict=True))
    width = max((len(path) for path, _ in shown), default=0)
    lines = [f"  {path:<{width}}  {text}".rstrip() for path, text in shown]
    if len(rows) > limit:
        lines.append(f"  ... and {len(rows) - limit:,} more")
    return "\n".join(filter(None, [headline, *lines, remedy]))


def listings(sections: Mapping[str, Sequence[Row]]) -> list[str]:
    """The `listing` of each headline that has rows."""
    return [listing(headline, rows, "") for headline, rows in sections.items() if rows]


def suggest(name: str, candidates: Iterable[str]) -> str:
    """` (did you mean ...?)`, or an empty string where nothing is near."""
    pool = sorted(candidates)
    at = bisect_left(pool, name)
    pool = pool[max(0, at - _NEIGHBOURS) : at + _NEIGHBOURS]
    near = difflib.get_close_matches(name[: 4 * _MAX_NAME], pool, n=3)
    near = near or [path for path in pool if path.endswith("/" + name)][:3]
    return f" (did you mean {' or '.join(repr(shorten(n)) for n in near)}?)" if near else ""


def some(names: Sequence[str], limit: int = 6) -> str:
    """The first few of `names`, on one line."""
    more = f", ... ({len(names):,} in all)" if len(names) > limit else ""
    return ", ".join(shorten(name, 60) for name in names[:limit]) + more if names else "nothing"
