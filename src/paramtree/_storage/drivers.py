"""What fsspec's drivers really do. Each difference is read off the driver, and not off its name."""

import posixpath
import re
import threading
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from paramtree._base.errors import FileAccessError, MissingFileError
from paramtree._base.messages import shorten

Range = tuple[int, int]  # The start and the stop of some bytes.

# Each driver has its own name for what changes when an object is replaced.
_STAMPS = (
    *("ETag", "generation", "etag", "blob_id", "xet_hash"),
    *("Last-Modified", "mtime", "modify", "created"),
)
_SECRET = re.compile(r"(?<=://)[^/\s]*@|\?[^\s'\"]+|Credential=\S+")


class Info(NamedTuple):
    """What a store says of one name."""

    is_file: bool
    size: int | None
    stamp: str  # It changes when the object is replaced. Some stores have none.

    @classmethod
    def of(cls, row: Mapping[str, Any]) -> "Info":
        stamp: Hashable = next((row[key] for key in _STAMPS if row.get(key)), "")
        # A listing and a single request may spell one stamp differently.
        if isinstance(stamp, datetime):
            stamp = stamp.timestamp()
        return cls(row["type"] == "file", row.get("size"), str(stamp).strip('"'))

    @property
    def tells_versions_apart(self) -> bool:
        return self.size is not None and bool(self.stamp)


def reason(error: BaseException) -> str:
    """The driver's words, without any credential."""
    return shorten(_SECRET.sub("", f"{type(error).__name__}: {error}"), 400)


def is_web_address(path: str) -> bool:
    """A web server has no folders and takes no files. Its driver keeps the scheme in a path."""
    return "://" in path


def _starts_with_bucket(path: str) -> bool:
    """Any other path starts at the root of a file system, or is a web address."""
    return not path.startswith("/") and not is_web_address(path)


class Driver:
    """One of fsspec's file systems. Its methods here take literal paths, and never a glob."""

    def __init__(self, fs: Any) -> None:
        self._fs = fs

    def _has_own(self, name: str) -> bool:
        """Whether the driver implements this method, in place of fsspec's generic one."""
        from fsspec import AbstractFileSystem

        method = getattr(self._fs, name, None)
        return getattr(method, "__func__", method) is not getattr(AbstractFileSystem, name, None)

    @contextmanager
    def asking(self, path: str, headline: str) -> Iterator[None]:
        """Give our error for whatever fails. Only "no such object" is a `MissingFileError`."""
        try:
            yield
        except FileNotFoundError as error:
            if refusal := self._why_no_bucket(path):
                raise FileAccessError(
                    f"{headline}: its bucket does not exist, or is hidden from you. "
                    f"{reason(refusal)}\nCheck the name and your rights, or create it."
                ) from None
            if failure := self._failure_behind(error, path):
                raise _no_access(headline, failure) from None
            raise MissingFileError(f"{headline}: there is no such object.") from None
        except MemoryError:
            raise
        except Exception as error:
            raise _no_access(headline, error) from None

    def _why_no_bucket(self, path: str) -> Exception | None:
        """The driver's error for the bucket, container or repository of `path`, if it has none."""
        if not _starts_with_bucket(path):
            return None
        names = path.split("/")
        for length in range(1, len(names) + 1):
            bucket = "/".join(names[:length])
            try:
                # A user who may not see a bucket's description may still be allowed to list it.
                with suppress(FileNotFoundError):
                    self._fs.info(bucket)
                    return None
                self._fs.ls(bucket, detail=True)
            except ValueError:
                continue  # A repository's name has more than one segment.
            except FileNotFoundError as error:
                # For any empty folder, fsspec raises with nothing but the path.
                is_merely_empty = error.args == (bucket,)
                return None if is_merely_empty else error
            except Exception:
                pass  # The rights may cover one folder alone.
            return None
        return None

    def _failure_behind(self, error: FileNotFoundError, path: str) -> BaseException | None:
        """Over HTTP, `info` calls every failure a missing file. A read tells them apart."""
        if error.__cause__ is None or not is_web_address(path):
            return None
        try:
            self._fs.cat_file(path, start=0, end=1)
        except FileNotFoundError:
            return None
        except Exception as failure:
            return failure
        return error.__cause__

    def forget(self) -> None:
        """Drop what the driver remembers of the store. On the Hub, asking again is rationed."""
        self._fs.invalidate_cache()

    def info(self, path: str) -> Info:
        return Info.of(self._fs.info(path))

    def list(self, path: str) -> dict[str, Info]:
        rows = self._fs.ls(path, detail=True)
        return {posixpath.basename(row["name"].rstrip("/")): Info.of(row) for row in rows}

    def read(self, path: str) -> bytes:
        return bytes(self._fs.cat_file(path))

    def read_ranges(self, path: str, ranges: Sequence[Range]) -> bytes:
        """Their bytes, one after the other. The driver may send the requests together."""
        starts = [start for start, _ in ranges]
        stops = [stop for _, stop in ranges]
        # The generic `cat_file` opens a file for each range, whose cache reads 5 MiB ahead.
        options = {} if self._has_own("cat_file") else {"cache_type": "none"}
        parts = self._fs.cat_ranges([path] * len(ranges), starts, stops, **options)
        for part in parts:
            if isinstance(part, Exception):
                raise part
        return b"".join(parts)

    def shows_only_whole_uploads(self, path: str) -> bool:
        """A bucket that cannot rename holds whole objects. Any other store may write in place."""
        return _starts_with_bucket(path) and not self._has_own("mv")

    def upload(self, file: Path, path: str) -> None:
        if not _starts_with_bucket(path):  # Of a bucket's path, this would create the bucket.
            folder, _, _ = path.rpartition("/")
            self._fs.makedirs(folder, exist_ok=True)
        # One call: a stream that an exception closes would commit half an object.
        self._fs.put_file(str(file), path)

    def move(self, source: str, target: str) -> None:
        """Rename with the most literal method that the driver has.

        fsspec's generic `mv` reads a path as a glob. So does the `mv` of a driver with a `mv_file`.
        """
        for name in ("mv_file", "mv"):
            if self._has_own(name):
                getattr(self._fs, name)(source, target)
                return
        self._fs.cp_file(source, target)
        self._fs.rm_file(source)

    def remove(self, path: str) -> None:
        self._fs.rm_file(path)


def _no_access(headline: str, error: BaseException) -> FileAccessError:
    if isinstance(error, NotImplementedError):
        return FileAccessError(f"{headline}: its driver cannot do that. Use a path on a disk.")
    if not threading.main_thread().is_alive():
        remedy = "The driver stops with the main thread. Let that wait for this call."
    else:
        # A driver's exception types do not tell these apart: to gcsfs a 403 is a plain OSError.
        remedy = "Check your rights there, the driver's credentials, and the connection."
    return FileAccessError(f"{headline}: {reason(error)}\n{remedy}")
