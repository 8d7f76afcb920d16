"""How treescope shows `Params` and `Packed`. Only treescope itself calls this."""

from collections.abc import Mapping
from typing import Any

from paramtree._base.errors import import_extra
from paramtree._inspect.outline import natural


def render_treescope(tree: Mapping[str, Any], path: str | None, subtree_renderer: Any) -> Any:
    repr_lib = import_extra("treescope.repr_lib", "treescope", "Rendering with treescope")
    leaves = dict(sorted(tree.items(), key=lambda item: natural(item[0])))
    return repr_lib.render_dictionary_wrapper(type(tree), leaves, path, subtree_renderer)
