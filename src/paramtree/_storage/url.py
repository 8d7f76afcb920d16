"""`Url`: an object or a folder of fsspec, in the shape of the `Path` that the formats use."""

import re
import uuid
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from paramtree._base.errors import (
    ArgumentError,
    FileAccessError,
    MissingExtraError,
    MissingFileError,
    import_extra,
)
from paramtree._base.messages import printable, shorten
from paramtree._storage.drivers import Driver, Info, Range, is_web_address, reason

# A password may hold a slash. Digits before the first slash are a port.
_MAY_HOLD_SECRET = re.compile(r"^https?:/+[^/]*@|:/+[^/]*:(?!\d+/)[^@]*@|\?", re.IGNORECASE)
_UPLOAD = re.compile(r"\.(.+)\.[0-9a-f]{32}\.saving")


def parse_url(text: str, what: str) -> "Url | Path":
    scheme, _, rest = text.partition(":")
    if _MAY_HOLD_SECRET.search(text):  # Refused, so that no message or pickle can show it.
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
    # Repeated slashes count as one, as on a disk. A store would take them for a folder with an
    # empty name, and would not list what is written there.
    rest = re.sub("/+", "/", rest.removeprefix("//")).rstrip("/")
    text = f"{scheme}://{rest}"
    fsspec = import_extra("fsspec", "fsspec", "A URL")
    try:
        # An async driver reads its cache in a thread of its own, while ours may clear it.
        is_async = fsspec.get_filesystem_class(scheme).async_impl
        options = {"use_listings_cache": False} if is_async else {}
        fs, path = fsspec.url_to_fs(text, **options)
    except ImportError as error:
        raise MissingExtraError(f"{what}: {scheme}:// needs a driver. {reason(error)}") from None
    except Exception as error:
        raise ArgumentError(f"{what}: cannot open '{shorten(text)}'. {reason(error)}") from None
    if "file" in fs.protocol:
        return Path(path)
    keeps_hash = "#" in path and not is_web_address(path)
    if "#" in text and not keeps_hash:
        raise ArgumentError(
            f"{what}: its driver would cut '{shorten(text)}' at the '#'. Choose a name without one."
        )
    return Url(text, path, Driver(fs))


def uploaded_to(name: str) -> str:
    """The name that an unfinished upload called `name` was meant for, or an empty string."""
    found = _UPLOAD.fullmatch(name)
    return found[1] if found else ""


@dataclass(frozen=True)
class Url:
    """A place in a store. Each method raises a `FileAccessError` for whatever fails.

    `list` and `version` ask the store anew. The others may get what the driver has remembered
    since then, or since `refresh`.
    """

    text: str
    path: str = field(compare=False)  # As the driver takes it.
    driver: Driver = field(compare=False, repr=False)
    listed: Info | None = field(default=None, compare=False)  # From the listing that named it.

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self.text}/{name}", f"{self.path}/{name}", self.driver)

    @property
    def parent(self) -> "Url":
        text, _, _ = self.text.rpartition("/")
        path, _, _ = self.path.rpartition("/")
        return Url(text, path, self.driver)

    @property
    def name(self) -> str:
        _, _, name = self.text.rpartition("/")
        return name

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    def _asking(self, verb: str) -> AbstractContextManager[None]:
        return self.driver.asking(self.path, f"Cannot {verb} '{printable(self)}'")

    def refresh(self) -> None:
        self.driver.forget()

    def stat(self) -> Info:
        with self._asking("load"):
            return self.driver.info(self.path)

    def info(self) -> Info | None:
        try:
            return self.stat()
        except MissingFileError:
            return None

    def exists(self) -> bool:
        return self.info() is not None

    def is_file(self) -> bool:
        info = self.info()
        return info is not None and info.is_file

    def is_dir(self) -> bool:
        info = self.info()
        return info is not None and not info.is_file

    def version(self, *, as_listed: bool = False) -> Hashable:
        if as_listed and self.listed and self.listed.tells_versions_apart:
            return self.text, self.listed
        self.refresh()
        return self.text, self.info()

    def list(self) -> Sequence[tuple["Url", bool]]:
        """What this folder holds, and whether each is a file. There may be no such folder."""
        found: dict[str, Info] = {}
        self.refresh()
        with suppress(MissingFileError), self._asking("list"):
            found = self.driver.list(self.path)
        if not found and is_web_address(self.path):
            raise FileAccessError(
                f"Cannot list '{printable(self)}': its server has no page of links for it, so what "
                "it holds is unknown. Give pt.load the URL of one file."
            )
        return [(replace(self / name, listed=info), info.is_file) for name, info in found.items()]

    def read_bytes(self) -> bytes:
        with self._asking("load"):
            return self.driver.read(self.path)

    def read_ranges(self, ranges: Sequence[Range]) -> bytes:
        with self._asking("load"):
            return self.driver.read_ranges(self.path, ranges)

    def check_writable(self) -> None:
        if is_web_address(self.path):
            raise FileAccessError(
                f"Cannot save '{printable(self)}': a web server is only read. Save to a disk or a "
                "bucket, and publish that."
            )

    @property
    def hides_uploads(self) -> bool:
        """Whether a save goes by way of a hidden name, which a kill leaves behind."""
        return not self.driver.shows_only_whole_uploads(self.path)

    def upload(self, file: Path) -> None:
        """Replace the object with `file`, or else leave it as it was."""
        with self._asking("save"):
            if not self.hides_uploads:
                self.driver.upload(file, self.path)
                return
            hidden = (self.parent / f".{self.name}.{uuid.uuid4().hex}.saving").path
            try:
                self.driver.upload(file, hidden)
                self.driver.move(hidden, self.path)
            except BaseException:
                with suppress(Exception):
                    self.driver.remove(hidden)
                raise

    def unlink(self) -> None:
        with suppress(MissingFileError), self._asking("remove"):
            self.driver.remove(self.path)
