"""Tracing a function by some weights, so that it can be run later and still act as a plain call."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax

from paramtree._base.arrays import Array, PyTree
from paramtree._base.errors import ScopeError
from paramtree._base.messages import listing
from paramtree._base.tracing import is_tracer
from paramtree._jaxpr.aliases import find_aliases
from paramtree._tree import flax
from paramtree._tree.keys import Keys, assign_at
from paramtree._tree.sameness import is_same_setting
from paramtree._tree.static_args import StaticArgs, split_static

T = TypeVar("T")
Call = tuple[PyTree, Sequence[object], Mapping[str, object]]  # The tree, `args` and `kw`.
_DELETED = object()
_ABSENT = jax.tree.flatten(None)


class _Change(NamedTuple):
    """A variable or an attribute of an NNX module that the function has set."""

    keys: Keys  # Its place among the modules.
    rest: StaticArgs  # The new value, without its traced arrays.
    new: range  # The positions of those among the jaxpr's outputs.
    old: range | None  # Those of the old arrays, if they are all that may differ.
    weight: str | None  # The path of the weight that it held.


class _Settings:
    """Watches what modules have beside their variables, such as a flag that `.eval()` sets."""

    def __init__(self, modules: list[object]) -> None:
        self._objects = flax.objects_in(modules)
        self._before = {path: flax.attributes_of(x) for path, x in self._objects.items()}

    def changed(self) -> dict[tuple[Hashable, str], object]:
        """The new values by path and name, with `_DELETED` for an attribute of any kind."""
        found = {}
        for path, module in self._objects.items():
            before = self._before[path]
            after = dict.fromkeys(before, _DELETED) | flax.attributes_of(module)
            for name, new in after.items():
                old = before.get(name, _DELETED)
                if new is old or any(isinstance(x, jax.Array) for x in jax.tree.leaves(new)):
                    continue
                if not is_same_setting(new, old):
                    found[path, name] = new
        return found


class TracedCall:
    """`fn(tree, *args, **kw)` as a jaxpr, whose inputs are some weights.

    All else is closed over, so settings and other Python values stay what they are. Flax lets a
    module be changed only in the trace that made it, so `fn` gets copies, and `finish` hands their
    changes on to the caller's.

    Args:
        fn: The function.
        build: Makes a new tree around other values for the weights.
        weights: By path.
        call: The caller's own tree and arguments.
    """

    def __init__(
        self,
        fn: Callable[..., PyTree],
        build: Callable[[Sequence[Array]], PyTree],
        weights: Mapping[str, Array],
        call: Call,
    ) -> None:
        self._modules = flax.modules_in(call)
        self._changes: list[_Change] = []
        _, args, kw = call

        def trace(arrays: Sequence[Array]) -> list[Array]:
            inner = build(arrays), *flax.clone_modules((args, kw))
            modules = flax.modules_in(inner)
            before = {keys: jax.tree.flatten(x) for keys, x in _parts(modules).items()}
            settings = _Settings(modules)
            tree, inner_args, inner_kw = inner
            outputs, self._result = split_static(fn(tree, *inner_args, **inner_kw), is_tracer)
            self._n_results = len(outputs)
            self._settings = settings.changed()
            paths = dict(zip(map(id, arrays), weights, strict=True))
            for keys, part in _parts(modules).items():
                self._note(keys, part, before.get(keys, _ABSENT), paths, outputs)
            return outputs

        self.jaxpr = jax.make_jaxpr(trace)(list(weights.values()))
        if self._changes:
            self._drop_rewrites()

    def _note(
        self,
        keys: Keys,
        part: object,
        before: tuple[list[Any], object],
        paths: Mapping[int, str],
        outputs: list[Array],
    ) -> None:
        """If `part` is not as it was `before`, add its new and old arrays to `outputs`."""
        old_leaves, old_structure = before
        leaves, structure = jax.tree.flatten(part)
        is_alike = structure == old_structure
        if is_alike and list(map(id, leaves)) == list(map(id, old_leaves)):
            return

        def add(arrays: Sequence[Array]) -> range:
            outputs.extend(arrays)
            return range(len(outputs) - len(arrays), len(outputs))

        traced, rest = split_static(part, is_tracer)
        is_comparable = is_alike and all(isinstance(x, jax.Array) for x in old_leaves)
        new = add(traced)
        old = add(old_leaves) if is_comparable and len(traced) == len(leaves) else None
        weight = next((paths[id(x)] for x in old_leaves if id(x) in paths), None)
        self._changes.append(_Change(keys, rest, new, old, weight))

    def _drop_rewrites(self) -> None:
        """NNX's own transforms write each variable back, also if its value is the same."""
        aliases = list(map(id, find_aliases(self.jaxpr.jaxpr)))
        self._changes = [
            change
            for change in self._changes
            if change.old is None
            or [aliases[i] for i in change.new] != [aliases[i] for i in change.old]
        ]
        if rows := [change.weight for change in self._changes if change.weight is not None]:
            headline = (
                "lowrank.adapt: the function changes these weights in place. Their new values have "
                "the factors in them, which the next call would add again."
            )
            raise ScopeError(listing(headline, rows, "Change a copy, from nnx.clone(model)."))

    def needed(self, outputs: Sequence[T]) -> list[T]:
        """Those outputs of the jaxpr that `finish` takes."""
        changed = [outputs[i] for change in self._changes for i in change.new]
        return [*outputs[: self._n_results], *changed]

    def finish(self, arrays: Sequence[Array]) -> PyTree:
        """Change the caller's modules, and give the function's result."""
        parts = _parts(self._modules) if self._changes else {}
        objects = flax.objects_in(self._modules) if self._settings else {}
        for (path, name), value in self._settings.items():
            if value is _DELETED:
                delattr(objects[path], name)
            else:
                setattr(objects[path], name, value)
        start = self._n_results
        for change in self._changes:
            new = change.rest.fill(arrays[start : start + len(change.new)])
            start += len(change.new)
            old = parts.get(change.keys)
            if flax.is_variable(old) and flax.is_variable(new):
                flax.set_variable(old, new)
            else:
                assign_at(self._modules, change.keys, new)
        return self._result.fill(arrays[: self._n_results])


def _parts(modules: Sequence[object]) -> dict[Keys, object]:
    """The variables in `modules`, and the leaves that stand in no variable."""
    return dict(jax.tree.leaves_with_path(modules, flax.is_variable))
