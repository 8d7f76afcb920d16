"""How treescope shows `Params` and `Packed`. Only treescope itself calls this."""

from collections.abc import Mapping

from paramtree._base.errors import import_extra
from paramtree._inspect.outline import natural


def render_treescope(
    tree: Mapping[str, object], path: str | None, subtree_renderer: object
) -> object:
    repr_lib = import_extra("treescope.repr_lib", "treescope", "Rendering with treescope")
    by_path = dict(tree.items())  # One call cuts all leaves out of a `Packed`.
    leaves = {path: by_path[path] for path in sorted(by_path, key=natural)}
    return repr_lib.render_dictionary_wrapper(type(tree), leaves, path, subtree_renderer)
