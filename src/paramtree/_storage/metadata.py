"""The JSON object that travels with a tree."""

from collections.abc import Mapping
from types import NoneType

from paramtree._base.errors import ArgumentError, ArgumentTypeError
from paramtree._base.messages import shorten

# Readers of JSON recurse, and Python refuses to parse an integer of over 4,300 digits.
_MAX_DEPTH = 100
_MAX_BITS = 14_000

_Keys = tuple[str | int, ...]  # The way from the top of the metadata to a value.


def copy_metadata(value: object) -> dict[str, object]:
    """A copy of the `metadata=` argument, in JSON's types."""
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise ArgumentTypeError(
            f"save: metadata is a dict, not a {type(value).__name__}. Give the value a name, as in "
            "{'note': value}, or use vars() or dataclasses.asdict() on a config."
        )
    return _as_json_object(value, ())


def _as_json_object(mapping: Mapping[str, object], keys: _Keys) -> dict[str, object]:
    for key in mapping:
        if not isinstance(key, str):
            raise ArgumentTypeError(
                f"{_naming(keys)} has the key {shorten(repr(key))}, and JSON's keys are "
                "strings. Use str(key)."
            )
    return {key: _as_json(inner, (*keys, key)) for key, inner in mapping.items()}


def _as_json(value: object, keys: _Keys) -> object:
    if len(keys) > _MAX_DEPTH:
        raise ArgumentError(
            f"{_naming(keys)} is over {_MAX_DEPTH} levels deep, or contains itself. Flatten it."
        )
    if isinstance(value, Mapping):
        return _as_json_object(value, keys)
    if isinstance(value, (list, tuple)):
        return [_as_json(inner, (*keys, i)) for i, inner in enumerate(value)]
    if isinstance(value, int) and value.bit_length() > _MAX_BITS:
        raise ArgumentError(f"{_naming(keys)} has over {_MAX_BITS:,} bits. Use hex(value).")
    if isinstance(value, (str, int, float, NoneType)):
        return value
    if hasattr(value, "tolist"):
        remedy = "Put it into the tree, or call .tolist() on it."
    else:
        remedy = "Use dicts, lists, strings, numbers, bools and None."
    raise ArgumentTypeError(
        f"{_naming(keys)} is a {shorten(type(value).__name__)}, which JSON cannot hold. {remedy}"
    )


def _naming(keys: _Keys) -> str:
    return "save: metadata" + shorten("".join(f"[{key!r}]" for key in keys))
