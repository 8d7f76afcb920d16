"""`load` and `metadata`."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import compress
from typing import Any, NamedTuple, TypeAlias, TypeVar, overload

from jax.typing import DTypeLike

from paramtree._base.arrays import PyTree
from paramtree._base.dtypes import DType, after_cast, floating_dtype
from paramtree._base.errors import ArgumentError, PathError
from paramtree._base.messages import notice
from paramtree._base.paths import check_path, no_scope, scopes
from paramtree._exec.flat import AnyFlat
from paramtree._layout.layout import Layout
from paramtree._layout.selectors import Where
from paramtree._layout.tags import STATE
from paramtree._storage.archive import Archive, Part, join_archives
from paramtree._storage.building import Builder
from paramtree._storage.conversion import Conversion, check_conversion
from paramtree._storage.converting import fit_via
from paramtree._storage.filling import fill, target_shardings
from paramtree._storage.fitting import Fit, check_scales, fit_to_like, load_headline
from paramtree._storage.formats.detect import make_chooser, read_chosen
from paramtree._storage.optimizer_states import check_optimizers
from paramtree._storage.places import PathLike, Place
from paramtree._storage.processes import check_same_file
from paramtree._tree.extras import Extras, remember_extras
from paramtree._tree.flatten import flatten
from paramtree._tree.inventory import Inventory
from paramtree._tree.keys import ROOT
from paramtree._tree.params import Params, params_of
from paramtree._tree.spec import Spec
from paramtree.sharding._placement import Placement

T = TypeVar("T")


Specs: TypeAlias = Mapping[str, "Spec | Specs"]


@overload
def load(
    path: PathLike,
    like: Specs | None = None,
    *,
    where: "Where | None" = None,
    placement: Placement | None = None,
    strict: bool = True,
    scope: str | None = None,
    via: Conversion | None = None,
    dtype: DTypeLike | None = None,
) -> Params: ...
@overload
def load(
    path: PathLike,
    like: T,
    *,
    where: "Where | None" = None,
    placement: Placement | None = None,
    strict: bool = True,
    scope: str | None = None,
    via: Conversion | None = None,
) -> T: ...
@overload
def load(
    path: PathLike,
    *,
    where: "Where | None" = None,
    placement: Placement | None = None,
    strict: bool = True,
    scope: str | None = None,
    via: Conversion | None = None,
    build: Callable[[], T],
) -> T: ...
def load(
    path: PathLike,
    like: PyTree = None,
    *,
    where: "Where | None" = None,
    placement: Placement | None = None,
    strict: bool = True,
    scope: str | None = None,
    via: Conversion | None = None,
    build: Callable[[], PyTree] | None = None,
    dtype: DTypeLike | None = None,
) -> Any:
    """The leaves of a file: one of `save`'s, or someone else's. Nothing is ever unpickled.

    Args:
        path: A safetensors file, a Hugging Face folder, an Orbax directory, step or run, an `.npz`,
            or a file of Flax's `to_bytes`. In other people's safetensors and `.npz` files, the dots
            in a name become slashes. A directory of `Checkpoints` gives its newest step. All but
            Orbax's may be at a URL, such as `s3://bucket/model`.
        like: A tree that gives the result its structure, dtypes, tags and shardings. Abstract
            shapes will do, and a spec table gives `Params`. Without it the result is `Params`,
            which hold the arrays and the numbers, and no strings.
        where: Read only these leaves. With `like`, the others come from it, and it must have each
            path of the file that is selected.
        placement: Shard the result by this.
        strict: With `False`, leaves that the file lacks come from `like`, those that `like` lacks
            are dropped, and a dataclass may be of another class. A notice lists them. A wrong
            shape or kind of dtype raises all the same, and so does the state of an optimizer's
            rule that would be read in part.
        scope: Read the subtree under this path as if it were the file. The other arguments then
            see paths without it.
        via: A `Conversion`, for a file with other names or axes than `like` has. `where` then
            selects among the paths of `like`.
        build: In place of `like`, a function that makes the tree. It is traced, and only the
            leaves that the file does not fill are computed.
        dtype: Without `like`, cast the floating leaves as they are read, as `clone` would.

    Returns:
        A tree in the type of `like`, or else `Params`. Without `like` they have the file's tags,
            and where it has none, those that `Params` gives.

    Raises:
        MissingFileError: If there is nothing at `path`.
        FileFormatError: If the file is damaged, or in a format that is not read.
        StructureError: If the file does not fit `like`. It lists the paths.
    """
    loader = Loader(like, where, placement, strict, scope, via, build, dtype)
    loaded = loader.load(make_chooser(path))
    check_same_file(loaded.tree, loaded.identity)
    return loaded.tree


class Loaded(NamedTuple):
    tree: PyTree
    identity: str  # A text that tells the file from any other.
    is_verified: bool  # Whether all of the file was read, and so checked.


class _Result(NamedTuple):
    tree: PyTree
    notice: str  # What `strict=False` has let pass. It is shown only if this attempt is the last.


@dataclass
class Loader:
    """The arguments of `load`, which serve for each file that it tries."""

    like: PyTree
    where: "Where | None" = None
    placement: Placement | None = None
    strict: bool = True
    scope: str | None = None
    via: Conversion | None = None
    build: Callable[[], PyTree] | None = None
    dtype: DTypeLike | None = None

    def __post_init__(self) -> None:
        if self.like is not None and self.build is not None:
            raise ArgumentError("load: build= takes the place of like=. Pass one of them.")
        has_tree = self.like is not None or self.build is not None
        self._dtype: DType | None = None
        if self.dtype is not None:
            self._dtype = floating_dtype(self.dtype, "load")
            if has_tree:
                raise ArgumentError(
                    "load: dtype= is for a load without like= or build=, whose tree has its own "
                    "dtypes. Cast that: build=lambda: pt.clone(model, dtype=...)."
                )
        if self.via is not None:
            check_conversion(self.via, "load")
            if not has_tree:
                raise ArgumentError(
                    "load: a Conversion starts from the paths and shapes of your model. Pass "
                    "like=model, or build= a function that makes it."
                )
        self._builder: Builder | None = None
        if self.build is not None:
            self._builder = Builder(self.build, is_placed=self.placement is not None)

    def load(self, choose: Callable[[], Place]) -> Loaded:
        """Load the file that `choose` names."""
        like = self.like if self._builder is None else self._builder.like

        def use(archive: Archive) -> tuple[Loaded, str]:
            part = under_scope(archive, self.scope)
            result = self._as_params(part) if like is None else self._as_like(part, like)
            identity = f"checksum {archive.checksum or 'unknown'}"
            return Loaded(result.tree, identity, is_verified=not archive.unread), result.notice

        loaded, skipped = read_chosen(choose, use)
        if skipped:
            notice(skipped)
        return loaded

    def _as_params(self, archive: Archive) -> _Result:
        """Load as if `like` were a spec table of the file's own arrays."""
        if not archive.entries and any(archive.extras.values.values()):
            raise ArgumentError(
                f"{load_headline(archive)}: this is text, which Params cannot hold. Pass like=, "
                "such as like='' for one string."
            )
        spec_of = cache(Spec)  # Leaves of one shape and dtype share a spec.
        specs = [spec_of(entry.shape, entry.dtype) for entry in archive.entries.values()]
        extras = archive.extras._replace(values={})
        archive.extras = Extras()  # Params have no strings or containers to compare these with.
        result = self._as_like(archive, _params_of_specs(archive.layout, specs))
        remember_extras(result.tree, extras)
        return result

    def _as_like(self, archive: Archive, like: PyTree) -> _Result:
        inventory = self._take_inventory(archive, like)
        flat = inventory.flat
        shardings = target_shardings(inventory, self.placement)
        if self.via is None:
            fit = fit_to_like(archive, inventory, self.where, self.strict)
        else:
            archive, fit = fit_via(archive, inventory, self.via, self.where, self.strict)
        dtypes = self._dtypes_to_read(archive, fit)
        check_scales(archive, dtypes)
        if _is_spec_table(like, flat):
            # The result is `Params`, with only the leaves that are selected.
            mask = bytes(map(fit.arrays.__contains__, flat.layout.paths))
            layout = flat.layout.unpacked().subset(mask)
            flat = flatten(_params_of_specs(layout, compress(flat.buffers, mask)))
            buffers = fill(archive, flat, dtypes, list(compress(shardings, mask)))
            return _Result(flat.rebuild(buffers), fit.notice)
        check_optimizers(archive, inventory, dtypes.keys())
        if self._builder is not None:
            flat = self._builder.complete(flat, dtypes, shardings)
        tree = flat.rebuild(fill(archive, flat, dtypes, shardings))
        return _Result(inventory.rebuild(tree, fit.restored), fit.notice)

    def _take_inventory(self, archive: Archive, like: PyTree) -> Inventory:
        if archive.extras.is_whole or self.via is not None or self._builder is not None:
            inventory = Inventory(like, "load")
        else:
            # A file that leaves things out may lack a dataclass, which then stays as it is.
            inventory = Inventory(like, "load", known=scopes(archive.entries))
        inventory.check_rebuild()
        return inventory

    def _dtypes_to_read(self, archive: Archive, fit: Fit) -> dict[str, DType]:
        """For each leaf that is read, the dtype that it gets."""
        dtypes = {path: kind.dtype for path, kind in fit.arrays.items() if path in archive.entries}
        if self._dtype is None:
            return dtypes
        return {
            path: after_cast(old, self._dtype, narrow=STATE not in archive.entries[path].tags)
            for path, old in dtypes.items()
        }


def _params_of_specs(layout: Layout, specs: Iterable[Any]) -> Params:
    """`Params` with a `Spec` in the place of each array."""
    return params_of(layout, specs)


def _is_spec_table(like: object, flat: AnyFlat) -> bool:
    if not isinstance(like, Mapping) or not flat.buffers:
        return False
    return all(isinstance(x, Spec) for x in flat.buffers)


def under_scope(archive: Archive, scope: str | None) -> Archive:
    """The file that saving the subtree at `scope` would have given. That may be one bare leaf."""
    if scope is None:
        return archive
    extras = archive.extras.under(check_path(scope))
    paths = archive.layout.paths
    below = [paths[i] for i in archive.layout.under(scope)]
    parts = [Part(path.removeprefix(f"{scope}/"), archive, path) for path in below]
    if not parts and scope in archive.entries:
        parts = [Part(ROOT, archive, scope)]
    has_values = any(value is not None for value in extras.values.values())
    if not parts and not has_values:
        raise PathError(f"{load_headline(archive)}: {no_scope(scope, paths)}")
    return join_archives(archive.file, parts, extras=extras)


def metadata(path: PathLike) -> dict[str, Any]:
    """What was passed as `metadata=` when `path` was saved, or `{}`. No array is read.

    Args:
        path: Whatever `load` opens.

    Examples:
        >>> pt.save("model.safetensors", {"w": 1.0}, metadata={"layers": [64, 64]})
        >>> pt.metadata("model.safetensors")
        {'layers': [64, 64]}
    """
    return read_chosen(make_chooser(path, "metadata"), lambda archive: archive.metadata)
