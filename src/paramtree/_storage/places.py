"""All that differs between a disk and a bucket: listing, reading ranges, replacing and removing."""

import os
import re
import tempfile
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from io import BufferedIOBase, BufferedReader
from pathlib import Path
from typing import NamedTuple

from paramtree._base.errors import ArgumentError, ArgumentTypeError, FileAccessError
from paramtree._base.messages import printable, shorten
from paramtree._storage import atomic
from paramtree._storage.bucket import OpenObject, open_object
from paramtree._storage.drivers import Range
from paramtree._storage.processes import by_lead
from paramtree._storage.url import Url, parse_url

PathLike = str | os.PathLike[str]
Place = Path | Url

NO_DIRECTORIES = (
    "At a URL, only safetensors files are saved, and no Orbax directory is read. Mount the bucket "
    "for those, or copy the directory."
)
# How often saves may overtake a reader before it makes them wait, or gives up where it cannot.
_PATIENCE = 3
_PATIENCE_WITHOUT_LOCKS = 20
_URL = re.compile(r"([A-Za-z][\w+.-]+::)*[A-Za-z][\w+.-]+:/")  # One letter is a drive of Windows.


def full_path(path: PathLike, what: str) -> Place:
    text = os.fspath(path) if isinstance(path, (str, os.PathLike)) else ""
    if not isinstance(text, str) or not text or "\0" in text:
        raise ArgumentTypeError(
            f"{what} takes the path of a file or a directory first, not {shorten(repr(path))}."
        )
    if _URL.match(text):
        return parse_url(text, what)
    return Path(os.path.expanduser(text)).absolute()


def check_writable(place: Place) -> None:
    if isinstance(place, Url):
        place.check_writable()


def on_disk(place: Place, what: str) -> Path:
    """`place`, for an Orbax directory that is to be written there."""
    if isinstance(place, Url):
        raise ArgumentError(
            f"{what}: '{printable(place)}' would need an Orbax directory. Save a name that ends "
            f"in .safetensors, or use Checkpoints without sharded=True.\n{NO_DIRECTORIES}"
        )
    return place


def list_folder(folder: Place) -> list[tuple[Place, Callable[[], bool]]]:
    """What it holds, each with a quick test for being a file. A missing folder is empty."""
    if isinstance(folder, Url):
        return [(child, partial(bool, is_file)) for child, is_file in folder.list()]
    try:
        return [(folder / entry.name, entry.is_file) for entry in os.scandir(folder)]
    except FileNotFoundError:
        return []
    except OSError as error:
        raise FileAccessError(
            f"Cannot list '{printable(folder)}': {shorten(error, 400)}\n"
            "Check the name of the directory, and its permissions."
        ) from error


def names_in(folder: Place) -> list[str]:
    return sorted(child.name for child, _ in list_folder(folder))


def exists(place: Place) -> bool:
    return place.exists() if isinstance(place, Url) else os.path.exists(place)


def current_path(target: Place) -> Place:
    return target if isinstance(target, Url) else atomic.current_path(target)


def version(place: Place, *, as_listed: bool = False) -> Hashable:
    """It changes whenever a save replaces `place`. `as_listed` spares a request to a server."""
    if isinstance(place, Url):
        return place.version(as_listed=as_listed)
    return atomic.version(place)


def refresh(place: Place) -> None:
    """Let the next questions about `place` and its neighbours get current answers."""
    if isinstance(place, Url):
        place.refresh()


def open_file(file: Place) -> BufferedReader:
    return open_object(file) if isinstance(file, Url) else file.open("rb")


def announce(stream: BufferedReader, start: int, stop: int) -> None:
    """Say that this range is about to be read, so that a store gets few requests for it."""
    if isinstance(stream.raw, OpenObject):
        stream.raw.announced = start, stop


def are_unchanged(streams: Sequence[BufferedReader]) -> bool:
    """Whether all that was read from these is of the versions that were opened. On a disk it is."""
    objects = [stream.raw for stream in streams if isinstance(stream.raw, OpenObject)]
    if objects:
        objects[0].url.refresh()  # They share a driver.
    return all(found.is_unchanged() for found in objects)


def take_turn(target: Place) -> AbstractContextManager[None]:
    """Keep other savers of `target` waiting. A store has no locks."""
    return atomic.take_turn(target) if isinstance(target, Path) else nullcontext()


def keep_savers_out(target: Place, tries: int) -> AbstractContextManager[None]:
    """Make savers wait, once they have replaced a reader's file too many times."""
    if isinstance(target, Path) and tries >= _PATIENCE:
        return atomic.take_turn(target.resolve())
    if tries >= _PATIENCE_WITHOUT_LOCKS:
        raise FileAccessError(
            f"Cannot load '{printable(target)}': {tries} times, a save replaced or removed what "
            "was being read. Save less often, or give Checkpoints a larger keep=."
        )
    return nullcontext()


def range_reader(
    file: Place, stream: BufferedReader
) -> Callable[[Sequence[Range]], Iterator[AbstractContextManager[BufferedIOBase]]]:
    """A function that opens a stream at the start of each range, also once `stream` is closed."""
    raw = stream.raw
    if isinstance(raw, OpenObject):
        return lambda ranges: map(nullcontext, raw.read_ranges(ranges))
    identity = _identity(stream)

    def open_at(start: int) -> AbstractContextManager[BufferedIOBase]:
        if stream.closed:
            return _reopen(file, identity, start)
        stream.seek(start)
        return nullcontext(stream)

    return lambda ranges: (open_at(start) for start, _ in ranges)


class _Identity(NamedTuple):
    """What tells an open file from another that has taken its name."""

    size: int
    modified: int


def _identity(stream: BufferedReader) -> _Identity:
    found = os.fstat(stream.fileno())
    return _Identity(found.st_size, found.st_mtime_ns)


@contextmanager
def _reopen(file: Place, identity: _Identity, start: int) -> Iterator[BufferedIOBase]:
    with open_file(file) as stream:
        if _identity(stream) != identity:
            raise FileAccessError(
                f"Cannot load '{printable(file)}': it was replaced while it was read. Load it "
                "again."
            )
        stream.seek(start)
        yield stream


def size_of(stream: BufferedReader) -> int:
    """The size of its file. Seeking to the end for it would drop what the stream has fetched."""
    return stream.raw.size if isinstance(stream.raw, OpenObject) else _identity(stream).size


def replace_file(
    target: Place, finish: Callable[[Path], None], *, together: bool, owner: Place | None = None
) -> None:
    """Let `finish` write a new file, and put that in the place of `target` if all goes well.

    `owner` is the index of a shard.
    """
    if isinstance(target, Path):
        index = owner if isinstance(owner, Path) else None
        atomic.replace(target, finish, together=together, owner=index)
        return

    def upload() -> None:
        with atomic.unchanged_on_error(target), tempfile.TemporaryDirectory() as folder:
            new = Path(folder, "new.safetensors")
            finish(new)
            target.upload(new)

    by_lead(upload, together=together)


def remove(target: Place) -> None:
    """Remove a file or a checkpoint. In a directory, the user's own files stay."""
    if isinstance(target, Path):
        atomic.remove(target)
    elif target.is_dir():
        raise OSError("it is a directory at a URL")
    else:
        target.unlink()
