"""Objects that belong to one process, and say so when they are pickled."""

from typing import ClassVar, NoReturn, Self

from paramtree._base.errors import ArgumentTypeError


class Unpicklable:
    _why_not: ClassVar[str]

    def __reduce__(self) -> NoReturn:
        raise ArgumentTypeError(f"{type(self).__name__} cannot be pickled: {self._why_not}")

    def __copy__(self) -> Self:
        # Without this method, `copy.copy` would go through `__reduce__`.
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin
