"""Where a file and `like` differ in what holds no data: classes, `None` and empty containers."""

from collections.abc import Iterable, Iterator
from functools import cached_property

from paramtree._base.messages import shorten
from paramtree._base.paths import first_in, scopes, segments
from paramtree._storage.archive import Archive
from paramtree._tree.extras import DICT, FILTERED, LIST, TUPLE, Extras
from paramtree._tree.inventory import Inventory
from paramtree._tree.opaque import is_code

_NONE = "None"
_BUILTIN = (DICT, LIST, TUPLE)


class _Side:
    """The outline of a file or of a tree.

    Attributes:
        types: As in `Extras`. A list and a tuple both count as a list.
        hollow: The same, for each `None` and all that is empty.
    """

    def __init__(self, leaves: Iterable[str], extras: Extras) -> None:
        # A file of 0.3.0 has the lengths of its lists, and no types.
        nones = {path: _NONE for path, value in extras.values.items() if value is None}
        self.types = {**extras.types, **dict.fromkeys(extras.lengths, LIST), **nones}
        empty_lists = (path for path, length in extras.lengths.items() if not length)
        self.hollow = {path: self.types[path] for path in (*extras.empty, *empty_lists, *nones)}
        self._leaves = {*leaves, *extras.values}.difference(self.hollow)
        self._paths = self._leaves.union(self.types)

    @cached_property
    def present(self) -> set[str]:
        """The paths at which it has anything at all, and the scopes above them."""
        return scopes(self._paths).union(self._paths, [""])

    def has_leaf(self, path: str) -> bool:
        return path in self._leaves

    def is_plain_at(self, path: str) -> bool:
        """Whether it has a dict, a list or `None` there, to which no class adds attributes."""
        return self.types.get(path) in (*_BUILTIN, _NONE)

    def omits(self, path: str) -> bool:
        """Whether it has a dict, a list or `None` where `path` would have to stand."""
        return path not in self.present and self.is_plain_at(first_in(self.present, path))

    def describe(self, path: str) -> str:
        name = shorten(self.types[path])
        return f"an empty {name}" if path in self.hollow and name != _NONE else name


class Containers:
    """Compares one file with one `like`."""

    def __init__(self, archive: Archive, like: Inventory) -> None:
        self._tree = like
        self._is_whole = archive.extras.is_whole
        self._lengths = archive.extras.lengths
        self._file = _Side(archive.entries, archive.extras)
        data = (path for path, x in like.objects.items() if not is_code(x))
        self._like = _Side([*like.flat.layout.paths, *data], like.extras)
        # The root has no path that a selector could match.
        self.hollow_in_file = [path for path in self._file.hollow if path]
        self.hollow_in_like = [path for path in self._like.hollow if path]

    def may_lack(self, path: str) -> bool:
        """Whether like's value may stand in for a Python value that the file does not have."""
        if not self._is_whole:
            return True
        if self._tree.is_in_equinox(path):
            return not self._file_omits(path)
        # A dataclass may have gained a field since the save. A dict or a list may not gain an item.
        above = first_in(self._file.present, path)
        is_new_field = above != path and above in self._tree.dataclasses
        return is_new_field and not self._file_omits(path)

    def _file_omits(self, path: str) -> bool:
        """Whether the file shows that the saved tree had nothing at `path`."""
        above = first_in(self._file.present, path)
        name, *_ = segments(path.removeprefix(above).lstrip("/"))
        # A file of 0.3.0 has no trace of an empty dict in a list. Only the list's length shows it.
        is_item = name.isdecimal() and int(name) < self._lengths.get(above, 0)
        return self._file.omits(path) and not is_item

    def differences(self) -> Iterator[tuple[str, str]]:
        """Each path with a remark. Leaves that only one side has are not among them."""
        if not self._is_whole:
            return
        for path, why in self._all_differences():
            # The containers in a rule's state depend on its view, and it loads under any view.
            if not first_in(self._tree.rules, path):
                yield path, why

    def _all_differences(self) -> Iterator[tuple[str, str]]:
        file = self._file
        like = self._like
        for path in like.types:
            if path in file.types and self._clash_at(path):
                yield path, f"like {like.describe(path)}, the file {file.describe(path)}"
        # A class decides for itself which attributes it has, so only dicts and lists count.
        for path in like.hollow:
            if like.is_plain_at(_parent(path)) and self._file_omits(path):
                yield path, f"like {like.describe(path)}, not in the file"
        for path in file.hollow:
            if file.is_plain_at(_parent(path)) and like.omits(path):
                yield path, f"the file {file.describe(path)}, not in like"

    def _clash_at(self, path: str) -> bool:
        ours = self._like.types[path]
        theirs = self._file.types[path]
        if ours == theirs or FILTERED in (ours, theirs):
            return False
        # A `None` and a value take each other's place.
        if _NONE in (ours, theirs) and (self._like.has_leaf(path) or self._file.has_leaf(path)):
            return False
        if path in self._like.hollow or path in self._file.hollow:
            return True
        classes = [name for name in (ours, theirs) if name not in _BUILTIN]
        if len(classes) == 1:
            # A dict may stand for a dataclass whose class is not at hand, except as the field of
            # another dataclass.
            return bool(path) and _parent(path) in self._tree.dataclasses
        return len(classes) == 2


def _parent(path: str) -> str:
    return path.rpartition("/")[0]
