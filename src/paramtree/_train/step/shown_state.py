"""A rule's state, in the nodes that its transformation expects."""

import jax
from jax.tree_util import PyTreeDef

from paramtree._base.errors import StructureError
from paramtree._base.messages import listing
from paramtree._exec.regroup import Source, regroup
from paramtree._layout.pairing import check_pair
from paramtree._layout.picks import Picks
from paramtree._train.rules import START_OVER, ResolvedRule
from paramtree._train.views import fit_view
from paramtree._tree.flatten import flatten
from paramtree._tree.optax_state import OptaxState


class ShownState:
    """Reads a stored state by path into the nodes that the transformation's `init` would make.

    So a state serves under any `view=`, and after a load. It raises if the paths, shapes or dtypes
    are not those that the transformation needs for `params`.

    Attributes:
        view: The tree in which the transformation sees the parameters.
        state: The state to give it.
    """

    def __init__(self, rule: ResolvedRule, params: Source, stored: OptaxState) -> None:
        self.view, first = fit_view(rule.view, rule.tx, params)
        self._treedef: PyTreeDef
        blanks, self._treedef = jax.tree_util.tree_flatten(first)
        with self.view.showing():
            kept = self.view.keep(rule.tx, rule.layout, first, self.view.show(params))
        self._name = f"rules/{rule.index}"
        needed = flatten({self._name: kept})
        self._stored = flatten({self._name: stored})
        check_pair(
            "Optimizer",
            ("the state it needs", needed.types_by_path()),
            ("opt_state", self._stored.types_by_path()),
            f"{START_OVER} For a stacked population, use jax.vmap.",
        )
        # `kept` has the very same blanks as `first`, so their identity shows which went where.
        position = {id(x): i for i, x in enumerate(blanks)}
        self._layout = needed.layout
        self._picks = Picks([position[id(x)] for x in needed.buffers], len(blanks))
        values = regroup(needed.layout, self._stored.source)
        self.state = jax.tree.unflatten(self._treedef, self._picks.put(blanks, values))

    def write_back(self, new: OptaxState) -> OptaxState:
        """Put `new`, which is like `state`, into the nodes that the stored state came in."""
        if self._treedef != jax.tree.structure(new):
            raise self._changed_structure(new)
        source = Source(self._layout, self._picks.pick(jax.tree.leaves(new)))
        return self._stored.rebuild(regroup(self._stored.layout, source))[self._name]

    def _changed_structure(self, new: OptaxState) -> StructureError:
        before = set(flatten({self._name: self.state}, numbers=True).layout.paths)
        after = set(flatten({self._name: new}, numbers=True).layout.paths)
        rows = [(path, "is new") for path in sorted(after - before)]
        rows += [(path, "is gone") for path in sorted(before - after)]
        headline = (
            "Optimizer: this transformation's update gives a state of another structure than its "
            "init, and a compiled step keeps one."
        )
        remedy = (
            "Let init make every part. In place of optax.monitor, give minimize a function as "
            "metrics=."
        )
        return StructureError(listing(headline, rows, remedy))
