"""Leaves that are no arrays. Their type says whether they may stand in a tree."""

import dataclasses
import enum
import functools
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from numbers import Number
from types import (
    BuiltinFunctionType,
    EllipsisType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    NoneType,
    SimpleNamespace,
)
from typing import TypeGuard, TypeVar

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, PartitionSpec, Sharding

from paramtree._base.errors import ArgumentTypeError
from paramtree._base.messages import listing, shorten

T = TypeVar("T")

_FUNCTIONS = (FunctionType, BuiltinFunctionType, MethodType, MethodDescriptorType)
_CODE = (*_FUNCTIONS, functools.partial, np.ufunc, jax.numpy.ufunc, type, np.dtype, ModuleType)
# These count as code: they belong to the machine, and a run may resume on another.
_DEVICES = (jax.Device, Mesh, AbstractMesh, PartitionSpec, Sharding)
_VALUES = (Number, np.number, np.bool_, str, bytes, enum.Enum, slice, EllipsisType)
_REMEDY = (
    "Use plain dicts, lists and NamedTuples, or jax.tree_util.register_dataclass, and "
    "jax.random keys for generators. Make a config a frozen dataclass of numbers, strings and "
    "functions, or keep it out of the tree."
    "\nFor a class of your own whose objects never change, call jax.tree_util.register_static({})."
)


def _is(x: object, kinds: type[T] | tuple[type[T], ...]) -> TypeGuard[T]:
    """Like `isinstance`, which would ask `x` for its class and so run the code of a proxy."""
    return issubclass(type(x), kinds)


def wrapped_by(x: object) -> object:
    """The function that `x` wraps, or `None`. JAX's wrappers, such as `jit`, record it."""
    if not callable(x):
        return None
    return getattr(x, "__dict__", {}).get("__wrapped__") or getattr(type(x), "__wrapped__", None)


def is_code(x: object) -> bool:
    """Whether `x` is a function, a class or their like, which the program makes anew."""
    return _is(x, (NoneType, *_CODE, *_DEVICES)) or wrapped_by(x) is not None


def is_always_a_setting(kind: type) -> bool:
    """Whether all objects of `kind` are settings. A wrapper or a dataclass needs `is_setting`."""
    return issubclass(kind, (*_VALUES, *_CODE, *_DEVICES))


def is_setting(x: object) -> bool:
    """Whether `x` may stand in a tree beside the arrays, and pass through each call unchanged."""
    if _is(x, _VALUES) or is_code(x):
        return True
    if is_empty(x) and not callable(x):
        return True
    return _is_frozen(x) and not _refused_fields(x)


def _is_frozen(x: object) -> bool:
    """Whether `x` is a frozen dataclass."""
    options = getattr(type(x), "__dataclass_params__", None)
    return bool(getattr(options, "frozen", False))


def _refused_fields(config: object) -> list[str]:
    """A phrase for each value in the dataclass `config` that is no setting."""
    assert dataclasses.is_dataclass(config)
    refused = []
    for field in dataclasses.fields(config):
        for x in jax.tree.leaves(getattr(config, field.name, None)):
            if not is_setting(x):
                refused.append(f"a {type(x).__name__} in its field {field.name}")
    return refused


def _describe(x: object) -> str:
    text = f"is a {shorten(type(x).__name__)}"
    if _is_frozen(x):
        cause, *_ = _refused_fields(x)
        text += f", with {cause}"
    return text


def check_settings(objects: Iterable[tuple[str, object]]) -> None:
    """Raise for those of these leaves, each with its path, that are no settings."""
    if refused := {path: x for path, x in objects if not is_setting(x)}:
        headline = (
            "These objects are no pytrees, so any data in them would not be copied, updated, "
            "trained or loaded."
        )
        rows = [(path, _describe(x)) for path, x in refused.items()]
        own = (type(x).__name__ for x in refused.values() if has_only_attributes(x))
        remedy = _REMEDY.format(shorten(next(own, "ThatClass")))
        raise ArgumentTypeError(listing(headline, rows, remedy))


def held_by(function: object) -> list[object]:
    """What `function` wraps, is bound to, has as defaults or closes over."""
    if _is(function, MethodType):
        return [function.__func__, function.__self__]
    if _is(function, functools.partial):
        return [function.func, function.args, function.keywords]
    held = [wrapped_by(function)]
    if _is(function, (jax.custom_jvp, jax.custom_vjp)) or has_only_attributes(function):
        held.append(getattr(function, "__dict__", None))  # Such as the rules of a derivative.
    if _is(function, FunctionType):
        held += [function.__defaults__, function.__kwdefaults__]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The variable has no value yet.
                held.append(cell.cell_contents)
    return held


def find_captured(function: object) -> Iterator[object]:
    """All that is `held_by` `function`, and likewise for the functions among that."""
    stack = [function]
    seen = {id(function): function}
    while stack:
        held = held_by(stack.pop())
        # Defaults and bound arguments come in tuples and dicts.
        held += [x for group in held if type(group) is tuple for x in group]
        held += [x for group in held if type(group) is dict for x in group.values()]
        new = {id(x): x for x in held if id(x) not in seen}
        seen |= new
        yield from new.values()
        stack += filter(is_code, new.values())


def has_only_attributes(x: object) -> bool:
    """Whether `x` is of a class that was written in Python, and keeps nothing in C."""
    kind = type(x)
    if kind is object:
        return True
    allocate: object = kind.__new__
    return allocate is object.__new__ and kind.__module__ != "builtins"


def is_empty(x: object) -> bool:
    """Whether `x` is code or surely holds nothing, so that nothing is lost without it."""
    if type(x) in (set, frozenset, deque):
        return not x
    if is_code(x):
        return True
    if not has_only_attributes(x) and type(x) is not SimpleNamespace:
        return False
    # The state is `None`, a dict of attributes, or a pair of those for a class with slots.
    state = object.__getstate__(x)
    tables = state if type(state) is tuple else (state,)
    values = [value for table in tables if isinstance(table, dict) for value in table.values()]
    return all(value is None for value in values)
