"""The shape of the package: its imports, its public names, and what importing it does."""

import ast
import dataclasses
import dis
import inspect
import re
import sys

import pytest

import paramtree as pt
from tests.helpers import ROOT, python, raises

pytestmark = [pytest.mark.core, pytest.mark.optimized]

SOURCE = ROOT / "src" / "paramtree"
# What each part may import besides itself.
CORE = {"_base", "_jaxpr", "_layout", "_exec", "_tree"}
ARROWS = {
    "_base": set(),
    "_jaxpr": {"_base"},
    "_layout": {"_base"},
    "_exec": {"_base", "_layout"},
    "_tree": {"_base", "_layout", "_exec"},
    "sharding": CORE,
    "initializers": CORE,
    "optim": CORE,
    "_update": CORE | {"sharding"},
    "_model": CORE | {"sharding"},
    "_storage": CORE | {"sharding"},
    "layers": CORE | {"_model", "initializers"},
    "_math": CORE | {"_model", "initializers"},
    "lowrank": CORE | {"_model", "initializers"},
    "_train": CORE | {"_model", "_update", "optim", "sharding"},
    "_inspect": CORE | {"_storage", "sharding"},
    "__main__": {"_inspect"},
    "_pickles": CORE | {"_model", "_update", "_train", "_inspect", "optim"},
}


def imported_parts(node):
    if isinstance(node, ast.ImportFrom):
        assert not node.level, "imports are absolute"
        names = [f"{node.module}.{alias.name}" for alias in node.names]
    else:
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
    return {
        [*name.split("."), "everything"][1] for name in names if name.split(".")[0] == "paramtree"
    }


def test_imports_follow_the_arrows():
    against = set()
    for file in set(SOURCE.rglob("*.py")) - {SOURCE / "__init__.py"}:
        part, module = (
            file.relative_to(SOURCE).parts[0].removesuffix(".py"),
            ast.parse(file.read_text()),
        )
        for node in ast.walk(module):
            for other in imported_parts(node) - ARROWS[part] - {part}:
                against.add((file.name, other, "eager" if node in module.body else "lazy"))
    assert against == {("path_mapping.py", "_inspect", "lazy")}


def signature(fn):
    parameters = [
        p.replace(annotation=p.empty)
        for p in inspect.signature(fn).parameters.values()
        if p.name[0] != "_"
    ]
    return re.sub(r"<class 'jax.numpy.(\w+)'>", r"\1", str(inspect.Signature(parameters)))


def members(cls):
    """Those of the class, the attributes that its constructor sets, and its subclasses' fields."""
    own = [base for base in cls.__mro__ if base.__module__.startswith("paramtree")]
    constructors = [base.__init__ for base in own if inspect.isfunction(base.__init__)]
    code = [step for init in constructors for step in dis.get_instructions(init)]
    with_fields = filter(dataclasses.is_dataclass, [cls, *cls.__subclasses__()])
    return {
        *(member for base in own for member in vars(base)),
        *(step.argval for step in code if step.opname == "STORE_ATTR"),
        *(field.name for kind in with_fields for field in dataclasses.fields(kind)),
    }


def describe(name, value):
    if inspect.ismodule(value):
        for member in sorted(value.__all__):
            yield from describe(f"{name}.{member}", getattr(value, member))
    elif inspect.isfunction(value) or inspect.ismethod(value):
        yield name + signature(value)
    elif inspect.isclass(value) and issubclass(value, Exception):
        yield f"{name}: {', '.join(base.__name__ for base in value.__bases__)}"
    elif inspect.isclass(value) and value.__module__.startswith("paramtree"):
        built_by_users = name.split(".")[-1] in (
            "Checkpoints",
            "Conversion",
            "Params",
            "Spec",
            "Store",
            "Optimizer",
            "Placement",
            "Result",
            "TrainState",
        )
        yield name + (signature(value) if built_by_users else "")
        for member in sorted(m for m in members(value) if not m.startswith("_")):
            yield from describe(f"{name}.{member}", getattr(value, member, None))
    else:
        yield name


def test_public_names_and_signatures_are_pinned():
    """A released line of `public_api.txt` may only gain optional arguments."""
    assert list(describe("pt", pt)) == (ROOT / "tests" / "public_api.txt").read_text().splitlines()


def test_importing_starts_no_backend_and_loads_no_extra():
    script = """
import sys, jax, optax
before = set(sys.modules)
import paramtree
added = {n.split(".")[0] for n in sys.modules} - {n.split(".")[0] for n in before}
assert added - sys.stdlib_module_names <= {"paramtree", "safetensors"}, added
jax.config.update("jax_num_cpu_devices", 3)
assert len(jax.devices("cpu")) == 3
"""
    python("-W", "error::DeprecationWarning", "-c", script)


def test_a_missing_extra_says_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "orbax.checkpoint", None)
    with raises(ImportError, '".[orbax]"', ".safetensors"):
        pt.save(tmp_path / "checkpoint", {"w": 1.0})


def test_only_the_tree_part_reaches_into_a_tree():
    reaching = {
        (file.name, node.attr)
        for file in SOURCE.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Attribute)
        and node.attr in ("_layout", "_buffers", "_flat", "_of")
        and ast.unparse(node.value) != "self"
        and file.parent.name != "_tree"
    }
    assert reaching == set()
