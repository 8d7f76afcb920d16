"""Reading an object at a URL as a file, with few requests and no bytes that nobody asked for."""

import io
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

from paramtree._base.arrays import in_batches
from paramtree._base.errors import FileAccessError
from paramtree._base.messages import printable
from paramtree._storage.drivers import Range
from paramtree._storage.url import Url

_FIRST = 2**14  # The bytes of a request that nobody has announced.
_PIECE = 2**23  # The most bytes of one request.
_BATCH = 2**26  # The bytes of the requests that are sent together.


def open_object(url: Url) -> io.BufferedReader:
    return io.BufferedReader(OpenObject(url), _PIECE)


class OpenObject(io.RawIOBase):
    """An object may be replaced between two requests, so ask `is_unchanged` after the last one.

    It is asked only then, because the Hugging Face Hub rations such requests.

    Attributes:
        announced: The range that the reader is going to read in small parts.
    """

    def __init__(self, url: Url) -> None:
        self.url = url
        self.announced: Range = (0, 0)
        self._info = url.stat()
        self._position = 0
        self._whole: bytes | None = None
        if self._info.tells_versions_apart:
            self.size = self._info.size or 0
        else:
            self._whole = url.read_bytes()  # Only a single request is sure to be of one version.
            self.size = len(self._whole)

    def is_unchanged(self) -> bool:
        """Whether it is the version that was opened, as of the URL's last `refresh`."""
        return self.url.info() == self._info

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self.size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        start = self._position
        stop = start + _FIRST
        announced_start, announced_stop = self.announced
        if announced_start <= start:
            stop = max(stop, announced_stop)
        stop = min(stop, start + len(buffer), self.size)
        stop = max(stop, start)  # A seek may have gone past the end.
        buffer[: stop - start] = self._fetch([(start, stop)])
        self._position = stop
        return stop - start

    def read_ranges(self, ranges: Sequence[Range]) -> Iterator[io.BytesIO]:
        """A stream at the start of each range. No other bytes are fetched."""
        for batch in in_batches(ranges, _length, _BATCH):
            ordered = sorted(batch)
            offsets = dict(zip(ordered, accumulate(map(_length, ordered), initial=0), strict=False))
            data = io.BytesIO(self._fetch(ordered))
            for span in batch:
                data.seek(offsets[span])
                yield data

    def _fetch(self, ordered: Sequence[Range]) -> bytes:
        """The bytes of these ranges, one after the other."""
        if self._whole is not None:
            return b"".join(self._whole[start:stop] for start, stop in ordered)
        pieces = _as_requests(ordered)
        data = self.url.read_ranges(pieces) if pieces else b""
        # The whole object has come, since it is small or since its server ignores ranges.
        if len(pieces) == 1 and len(data) == self.size:
            self._whole = data
            return self._fetch(ordered)
        if len(data) == sum(map(_length, pieces)):
            return data
        raise FileAccessError(
            f"Cannot load '{printable(self.url)}': it was replaced while it was read, or its "
            "server sends other bytes than were asked for. Load it again, or load a copy."
        )


def _length(span: Range) -> int:
    start, stop = span
    return stop - start


def _as_requests(ordered: Sequence[Range]) -> list[Range]:
    """Neighbours share a request, and a long range gets several."""
    start_by_stop: dict[int, int] = {}
    for start, stop in ordered:
        start_by_stop[stop] = start_by_stop.pop(start, start)
    return [
        (at, min(at + _PIECE, stop))
        for stop, start in start_by_stop.items()
        for at in range(start, stop, _PIECE)
    ]
