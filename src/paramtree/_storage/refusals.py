"""Why a file does not load.

Only what is wrong in its bytes counts as damage, since damage makes a run go back a step.
"""

import errno
import re
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from paramtree._base.errors import FileAccessError, FileFormatError, ParamtreeError
from paramtree._base.messages import printable, shorten

# The versions of the files that a load in this process has found damaged, by `places.version`.
# Whichever call has found one, no `Checkpoints` may go on counting it.
known_damage: set[Hashable] = set()

# Failures of the system that only their text tells from damage. Orbax's storage library raises a
# ValueError for everything, and Python raises a plain RuntimeError where it gets no thread.
_NO_ACCESS = re.compile(
    r"\b(PERMISSION_DENIED|RESOURCE_EXHAUSTED|UNAVAILABLE): |new thread|new futures|bad_alloc"
)


def refusal(file: object, cause: str, *, is_damage: bool = True) -> FileFormatError:
    message = f"Cannot load '{printable(file)}': {cause}"
    return FileFormatError(message, _damaged=str(file) if is_damage else None)


def damaged_file(error: BaseException) -> str | None:
    """The file whose bytes are not as they were written, if that is what `error` says."""
    return error._damaged if isinstance(error, FileFormatError) else None


def mismatch(file: object, part: str) -> FileFormatError:
    return refusal(
        file,
        f"it is damaged, for {part} does not match its checksum. Get it again, or load an earlier "
        "one.",
    )


def no_access(file: object, cause: str) -> FileAccessError:
    return FileAccessError(f"Cannot load '{printable(file)}': {cause}.")


@contextmanager
def refuse_damage(file: object) -> Iterator[None]:
    """Give our error for whatever a parser raises: a damaged file can make that anything."""
    try:
        yield
    except ParamtreeError:
        raise
    except Exception as error:
        link: BaseException | None = error
        while link is not None:  # Orbax wraps some errors in its own.
            if _is_of_the_system(link):
                raise no_access(file, _describe(link)) from None
            link = link.__cause__
        raise refusal(
            file, f"it is truncated, incomplete or damaged ({_describe(error)}). Get it again."
        ) from error


def _is_of_the_system(error: BaseException) -> bool:
    """Whether `error` shows a lack of rights, memory or a package, and says nothing of the file."""
    if isinstance(error, (MemoryError, ImportError)):
        return True
    # A file that is missing from a checkpoint, or a seek to a wrong place, is damage.
    if isinstance(error, OSError) and error.errno not in (None, errno.ENOENT, errno.EINVAL):
        return True
    return _NO_ACCESS.search(str(error)) is not None


def _describe(error: BaseException) -> str:
    return shorten(f"{type(error).__name__}: {error}", 400)
