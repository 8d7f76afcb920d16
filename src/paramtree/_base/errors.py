"""The error types."""

import importlib
from types import ModuleType


class ParamtreeError(Exception):
    """The base of every paramtree error. Each also derives from the fitting built-in."""

    def __str__(self) -> str:
        # KeyError would show the repr of its message, with the line breaks escaped.
        return str(self.args[0]) if self.args else ""


class PathError(ParamtreeError, KeyError):
    """A path is not in the tree."""


class StructureError(ParamtreeError, ValueError):
    """Paths, shapes or dtypes do not fit together."""


class SelectorError(ParamtreeError, ValueError):
    """A selector is malformed or matches nothing, or a rule table leaves a gap."""


class ArgumentError(ParamtreeError, ValueError):
    """An argument has a value that cannot work."""


class OutOfRangeError(ArgumentError, IndexError):
    """A stack has no member at an index."""


class ArgumentTypeError(ParamtreeError, TypeError):
    """An argument or a leaf has a type or dtype that cannot work."""


class DonationError(ParamtreeError, ValueError):
    """A buffer cannot be donated, or is gone because an earlier call was given it."""


class ScopeError(ParamtreeError, ValueError):
    """A model makes a write that would be lost."""


class PlacementError(ParamtreeError, ValueError):
    """A device, a mesh axis or a split is not available."""


class NonFiniteError(ParamtreeError, ValueError):
    """A tree holds NaN or infinity."""


class WaitTimeoutError(ParamtreeError, TimeoutError):
    """A `Store` did not reach the version in time, or `Checkpoints` the step."""


class FileFormatError(ParamtreeError, ValueError):
    """A file is damaged, unsafe, too new, or of a kind that is not read."""

    def __init__(self, *args: object, _damaged: str | None = None) -> None:
        super().__init__(*args)
        self._damaged = _damaged  # The file, unless it is as it was written and merely of no use.


class FileAccessError(ParamtreeError, OSError):
    """A file cannot be read or written."""


class MissingFileError(FileAccessError, FileNotFoundError):
    """There is no such file."""


class MissingExtraError(ParamtreeError, ImportError):
    """A feature needs a package that is not installed."""


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to get it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs {module}, which could not be imported ({error}).\n"
            f'In a clone of paramtree, run: pip install ".[{extra}]"'
        ) from error
