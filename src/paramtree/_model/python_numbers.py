"""Telling Python's numbers from NumPy's."""

from typing import TypeGuard

from paramtree._base.arrays import NUMBERS


def is_python_number(x: object) -> TypeGuard[complex]:
    """Whether `x` is a number without a dtype. `isinstance` would take `np.float64` for a float."""
    return type(x) in NUMBERS
