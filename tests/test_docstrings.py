"""The reference explains each public call with more than two arguments."""

import inspect
import re

import pytest

import paramtree as pt

# Only the library makes these, so a user needs their attributes and not their arguments.
GIVEN_OUT = (pt.Scope, pt.Summary)


def public(name, value):
    """The functions, classes and methods at and below `name`."""
    if inspect.ismodule(value):
        for member in value.__all__:
            yield from public(f"{name}.{member}", getattr(value, member))
    elif inspect.isfunction(value) or inspect.ismethod(value):
        yield name, value
    elif inspect.isclass(value) and is_ours(value) and not issubclass(value, Exception):
        yield name, value
        members = {member for base in value.__mro__ if is_ours(base) for member in vars(base)}
        for member in sorted(members):
            if not member.startswith("_"):
                yield from public(f"{name}.{member}", getattr(value, member))


def is_ours(cls):
    return cls.__module__.partition(".")[0] == "paramtree"


def arguments(value):
    names = inspect.signature(value).parameters
    return [name for name in names if name != "self" and not name.startswith("_")]


def section(value, title):
    """The indented lines below `title:`."""
    found = re.search(rf"^{title}:\n((?: {{4}}.*\n?)+)", inspect.getdoc(value) or "", re.MULTILINE)
    return found[1] if found else ""


def entries(value, title):
    return re.findall(r"^ {4}\*{0,2}(\w+): \S", section(value, title), re.MULTILINE)


LONG = {name: value for name, value in public("pt", pt) if len(arguments(value)) > 2}
FUNCTIONS = [name for name, value in LONG.items() if not inspect.isclass(value)]
CLASSES = [name for name in LONG if name not in FUNCTIONS and LONG[name] not in GIVEN_OUT]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_explains_each_argument_in_order(name):
    assert entries(LONG[name], "Args") == arguments(LONG[name])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_says_what_it_returns(name):
    returns_nothing = inspect.signature(LONG[name]).return_annotation in (None, "None")
    assert returns_nothing or section(LONG[name], "Returns")


@pytest.mark.parametrize("name", CLASSES)
def test_a_class_explains_each_argument(name):
    explained = entries(LONG[name], "Args") + entries(LONG[name], "Attributes")
    assert [argument for argument in arguments(LONG[name]) if argument not in explained] == []


def test_the_walk_reaches_submodules_methods_and_classes():
    assert {"pt.polyak", "pt.optim.adam", "pt.Scope.param", "pt.MovingAverage.of"} <= {*FUNCTIONS}
    assert {"pt.Optimizer", "pt.Spec", "pt.TrainState"} <= {*CLASSES}
