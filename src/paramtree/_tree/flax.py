"""All that the library knows of Flax's trees. It never imports Flax."""

import sys
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any, TypeVar

import jax

from paramtree._base.arrays import PyTree
from paramtree._base.errors import ArgumentError, ArgumentTypeError, StructureError
from paramtree._base.messages import listing, shorten
from paramtree._base.paths import first_in, scopes, segments

T = TypeVar("T")
# An NNX variable keeps its array under this name, so that its paths end in it.
VALUE = "value"
PARAMS = "params"  # The collection that Linen trains.
FP8 = "_overwrite_with_gradient"  # The collection with the scales of its 8-bit layers.


def nnx_class(name: str) -> Any:
    """A class of `flax.nnx`, or `()` if that is not imported. Nothing is an instance of `()`."""
    return getattr(sys.modules.get("flax.nnx"), name, ())


def is_variable(node: object) -> bool:
    return isinstance(node, nnx_class("Variable"))


def is_intermediate(node: object) -> bool:
    return isinstance(node, nnx_class("Intermediate"))


def is_nnx(node: object) -> bool:
    """Whether `node` is a module, a variable, or an `nnx.State` that has variables."""
    if isinstance(node, nnx_class("State")):
        return any(map(is_variable, jax.tree.leaves(node, is_variable)))
    return isinstance(node, (nnx_class("Pytree"), nnx_class("Variable")))


def modules_in(tree: PyTree) -> list[object]:
    """The outermost nodes of `tree` that pass `is_nnx`."""
    if not nnx_class("Pytree"):
        return []
    return list(filter(is_nnx, jax.tree.leaves(tree, is_nnx)))


def clone_modules(tree: T) -> T:
    """`tree` with copies of its NNX nodes, which share with each other what the originals share."""
    modules = modules_in(tree)
    if not modules:
        return tree
    copies = iter(sys.modules["flax.nnx"].clone(modules))
    cloned: T = jax.tree.map(lambda x: next(copies) if is_nnx(x) else x, tree, is_leaf=is_nnx)
    return cloned


def objects_in(modules: list[object]) -> dict[Hashable, object]:
    """Each module in `modules`, at any depth, by its path."""
    if not modules:
        return {}
    nodes = sys.modules["flax.nnx"].iter_graph(modules)
    return {path: node for path, node in nodes if isinstance(node, nnx_class("Pytree"))}


def attributes_of(module: object) -> dict[str, object]:
    """All but Flax's own records."""
    return {name: x for name, x in vars(module).items() if not name.startswith("_pytree__")}


def set_variable(variable: Any, source: Any) -> None:
    """Give `variable` the value of `source`. Flax raises if it is from outside the transform."""
    variable.set_raw_value(source.get_raw_value())


def is_flax_filter(test: object) -> bool:
    """Whether `test` is a filter such as `nnx.Not(...)`, which expects variables and no arrays."""
    return type(test).__module__.startswith("flax.")


def is_from_another_trace(error: Exception) -> bool:
    """Whether Flax has raised `error` for a change to a module from outside the transform."""
    return type(error).__name__ == "TraceContextError"


def variable_names(paths: Collection[str]) -> dict[str, str]:
    """Each path without a closing `/value` that is the only child of its scope, as in NNX."""
    n_children = Counter(map(_parent, scopes(paths).union(paths)))
    names = {}
    for path in paths:
        name = path.removesuffix(f"/{VALUE}")
        names[path] = name if n_children[name] == 1 else path
    return names


def _parent(path: str) -> str:
    parent, _, _ = path.rpartition("/")
    return parent


def make_state(parts: Mapping[tuple[str | int, ...], PyTree]) -> PyTree:
    """An `nnx.State` with each of `parts` under its keys."""
    return sys.modules["flax.nnx"].from_flat_state(parts)


def check_no_refs(kinds: Iterable[tuple[str, type]]) -> None:
    """Raise for mutable references. `kinds` has the path and type of a module's other leaves."""
    rows = [path for path, kind in kinds if _is_reference(kind)]
    if rows:
        headline = "These leaves are mutable references, which a pure function cannot return."
        remedy = "Use arrays. In NNX that is model = nnx.with_vars(model, ref=False, hijax=False)."
        raise ArgumentTypeError(listing(headline, rows, remedy))


def _is_reference(kind: type) -> bool:
    return issubclass(kind, jax.Ref) or kind.__name__ == "HijaxVariable"


def check_no_fp8(trained: Iterable[str]) -> None:
    if rows := [path for path in trained if FP8 in segments(path)]:
        headline = (
            "Optimizer: Flax's fp8 layers are not served. The gradients of these leaves are their "
            "next values, which must not be averaged, clipped or stepped."
        )
        remedy = "Use the layers in 16 bits, or train with Flax's own TrainState."
        raise ArgumentError(listing(headline, rows, remedy))


def check_no_collections(paths: Iterable[str], trained: Iterable[str]) -> None:
    """Raise if one of `trained` stands in a scope beside `params`, as Linen's constants do."""
    # The scopes that hold a `params`. The root of the tree is "".
    roots = {_parent(scope) for scope in scopes(paths) if segments(scope)[-1] == PARAMS}

    def is_in_a_collection(path: str) -> bool:
        *above, name = segments(path)
        if not above or PARAMS in above or name == VALUE:  # An NNX variable says what it is.
            return False
        return "" in roots or bool(first_in(roots, "/".join(above[:-1])))

    if rows := list(filter(is_in_a_collection, trained)):
        headline = (
            "Optimizer.init: these leaves stand beside 'params', as Linen's constants and caches "
            "do, and nothing says whether they are to be trained."
        )
        remedy = "Tell the Optimizer: where='**/params' trains only those, and where='**' all."
        raise ArgumentError(listing(headline, rows, remedy))


def find_ties(variables: Mapping[str, object]) -> list[tuple[str, str]]:
    """Among some variables by path, each one that has stood at an earlier path, with that path."""
    first_paths: dict[int, str] = {}  # By the id of the variable.
    ties = []
    for path, variable in variables.items():
        earlier = first_paths.setdefault(id(variable), path)
        if earlier != path:
            ties.append((path, earlier))
    return ties


def check_no_ties(ties: list[tuple[str, str]]) -> None:
    if ties:
        headline = (
            "These NNX variables stand in two places, as tied weights and a shared Rngs do. A new "
            "module would have a copy in each, and they would come apart."
        )
        rows = [(path, f"is also '{shorten(earlier)}'") for path, earlier in ties]
        remedy = (
            "Pass the state from `graph, state = nnx.split(model)`, which has each once, and call "
            "nnx.merge(graph, state) where you need the model, as in the loss. If they are to "
            "be separate, as a target is, put nnx.clone(model) in one place.\n"
            "A file with both copies gives the first to pt.load(path, like=state, strict=False)."
        )
        raise StructureError(listing(headline, rows, remedy))
