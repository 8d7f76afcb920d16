"""`Url`: an object or a folder of fsspec, in the shape of the `Path` that the formats use."""

import io
import re
import threading
import uuid
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path, PurePosixPath
from typing import Any

from paramtree._base.arrays import in_batches
from paramtree._base.errors import (
    ArgumentError,
    FileAccessError,
    MissingExtraError,
    MissingFileError,
    import_extra,
)
from paramtree._base.messages import printable, shorten

Range = tuple[int, int]

# These show an upload whole or not at all, and their paths start with a bucket.
_OBJECT_STORES = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss")
# Each driver has its own name for what changes when an object is replaced.
_STAMPS = ("ETag", "generation", "etag", "blob_id", "mtime", "modify", "created")
_MAY_HOLD_SECRET = re.compile(r"^https?:/+[^/]*@|:/+[^/]*:[^@]*@|\?", re.IGNORECASE)
_SECRET = re.compile(r"(?<=://)[^/\s]*@|\?[^\s'\"]+|Credential=\S+")
# Bytes: of the first request for a header, of the largest request, and of those sent together.
_FIRST, _PIECE, _BATCH = 2**14, 2**23, 2**26


def parse_url(text: str, what: str) -> "Url | Path":
    scheme, _, rest = text.partition(":")
    if _MAY_HOLD_SECRET.search(text):  # So no message, repr or pickle can show one.
        raise ArgumentError(
            f"{what}: this {scheme} URL has a password or a query, and is not shown. Leave that "
            "out, and give credentials to the driver: in its environment variables, or in "
            "fsspec.config."
        )
    if not rest.startswith("//") or not rest.strip("/") or "::" in text:
        raise ArgumentError(
            f"{what}: '{shorten(text)}' is no plain URL, like 's3://bucket/run'. Pass it as a str, "
            "since a Path drops a slash, and chain no other to it with '::'."
        )
    # As on a disk. A store would write under an empty name, and not list it.
    text = f"{scheme}://" + re.sub("/+", "/", rest[2:]).rstrip("/")
    fsspec = import_extra("fsspec", "fsspec", "A URL")
    options = {"use_listings_cache": False} if scheme in _OBJECT_STORES else {}
    try:
        fs, path = fsspec.url_to_fs(text, **options)
    except ImportError as error:
        raise MissingExtraError(f"{what}: {scheme}:// needs a driver. {_cause(error)}") from None
    except Exception as error:
        raise ArgumentError(f"{what}: cannot open '{shorten(text)}'. {_cause(error)}") from None
    return Path(path) if "file" in fs.protocol else Url(text, path, fs)


def _cause(error: Exception) -> str:
    return shorten(_SECRET.sub("", f"{type(error).__name__}: {error}"), 400)


@dataclass(frozen=True)
class Url:
    """Each method asks the server anew, and raises a `FileAccessError` for whatever fails."""

    text: str
    path: str = field(compare=False)  # As `fs` takes it.
    fs: Any = field(compare=False, repr=False)
    listed_version: Hashable = field(default=None, compare=False)

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self.text}/{name}", f"{self.path}/{name}", self.fs)

    @property
    def parent(self) -> "Url":
        return Url(self.text.rpartition("/")[0], self.path.rpartition("/")[0], self.fs)

    @property
    def name(self) -> str:
        return self.text.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def _is_in_bucket(self) -> bool:
        return self.text.partition(":")[0] in _OBJECT_STORES

    @contextmanager
    def _asking(self, verb: str) -> Iterator[None]:
        headline = f"Cannot {verb} '{printable(self)}'"
        try:
            self.fs.invalidate_cache()  # A follower would never see a new step.
            yield
        except FileNotFoundError:
            if self._is_in_bucket and not self._has_bucket():
                raise FileAccessError(
                    f"{headline}: its bucket does not exist. Check the name, or create it."
                ) from None
            raise MissingFileError(f"{headline}: there is no such object.") from None
        except Exception as error:
            check = "rights" if isinstance(error, PermissionError) else "connection"
            remedy = f"Check the {check} and the driver's credentials."
            if not threading.main_thread().is_alive():
                remedy = "The driver stops with the main thread. Let that wait for this call."
            raise FileAccessError(f"{headline}: {_cause(error)}\n{remedy}") from None

    def _has_bucket(self) -> bool:
        try:
            self.fs.info(self.path.partition("/")[0])
        except Exception as error:  # Rights may cover a folder, and not its bucket.
            return not isinstance(error, FileNotFoundError)
        return True

    def _info(self) -> dict[str, Any]:
        with suppress(MissingFileError), self._asking("load"):
            return dict(self.fs.info(self.path))
        return {}

    def exists(self) -> bool:
        return bool(self._info())

    def is_file(self) -> bool:
        return self._info().get("type") == "file"

    def is_dir(self) -> bool:
        return self._info().get("type") == "directory"

    def version(self) -> Hashable:
        return _version(self._info())

    def list(self) -> Sequence[tuple["Url", bool]]:
        """What this folder holds, and whether each is a file. There may be no such folder."""
        found, rows = [], []
        with suppress(MissingFileError), self._asking("list"):
            found = self.fs.ls(self.path, detail=True)
        for info in found:
            child = self / info["name"].rstrip("/").rpartition("/")[2]
            rows.append((replace(child, listed_version=_version(info)), info["type"] == "file"))
        return rows

    def open(self, mode: str = "rb") -> io.BufferedReader:
        return io.BufferedReader(OpenObject(self), _PIECE)

    def read_bytes(self) -> bytes:
        with self._asking("load"):
            return bytes(self.fs.cat_file(self.path))

    def upload(self, file: Path) -> None:
        """Replace the object with `file`, or else leave it as it was."""
        with self._asking("save"):
            if self._is_in_bucket:
                self.fs.put_file(str(file), self.path)
                return
            hidden = (self.parent / f".{uuid.uuid4().hex}.saving").path
            try:
                self.fs.makedirs(self.parent.path, exist_ok=True)
                self.fs.put_file(str(file), hidden)
                self.fs.mv(hidden, self.path)
            finally:
                with suppress(Exception):
                    self.fs.rm_file(hidden)

    def remove(self) -> None:
        with suppress(MissingFileError), self._asking("remove"):
            self.fs.rm_file(self.path)


def _version(info: dict[str, Any]) -> Hashable:
    stamp = next((str(info[key]) for key in _STAMPS if info.get(key)), "")
    return info.get("type"), info.get("size"), stamp


class OpenObject(io.RawIOBase):
    """All that it reads is of one version of the object, as from an open file, or it raises."""

    def __init__(self, url: Url) -> None:
        with url._asking("load"):
            info = url.fs.info(url.path)
        self._url, self._version, self.size = url, _version(info), info["size"] or 0
        self._position, self._ahead = 0, _FIRST

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position: int = offset + (0, self._position, self.size)[whence]
        self._ahead = self._ahead if position == self._position else _FIRST
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        """Requests grow for as long as the reader goes straight on."""
        size = max(0, min(len(buffer), self._ahead, self.size - self._position))
        buffer[:size] = self._fetch([(self._position, self._position + size)])
        self._position, self._ahead = self._position + size, min(4 * self._ahead, _PIECE)
        return size

    def read_ranges(self, ranges: Sequence[Range]) -> Iterator[io.BytesIO]:
        """A stream at the start of each range. No other bytes are fetched."""
        for batch in in_batches(ranges, lambda span: span[1] - span[0], _BATCH):
            ordered = sorted(batch)
            sizes = (stop - start for start, stop in ordered)
            places = dict(zip(ordered, accumulate(sizes, initial=0), strict=False))
            data = io.BytesIO(self._fetch(ordered))
            for span in batch:
                data.seek(places[span])
                yield data

    def _fetch(self, ordered: Sequence[Range]) -> bytes:
        """The bytes of these ranges, one after the other. Neighbours share a request."""
        runs, url = dict[int, int](), self._url
        for start, stop in ordered:
            runs[stop] = runs.pop(start, start)
        pieces = [
            (a, min(a + _PIECE, b)) for b, start in runs.items() for a in range(start, b, _PIECE)
        ]
        if not pieces:
            return b""
        starts, stops = map(list, zip(*pieces, strict=True))
        with url._asking("load"):
            parts = url.fs.cat_ranges([url.path] * len(pieces), starts, stops, on_error="return")
            if error := next((part for part in parts if isinstance(part, Exception)), None):
                raise error
        data = b"".join(parts)
        if url.version() != self._version or len(data) != sum(stops) - sum(starts):
            raise FileAccessError(
                f"Cannot load '{printable(url)}': it was replaced while it was read, or its server "
                "sends other bytes than were asked for. Load it again, or load a copy."
            )
        return data
