"""`take` and `put`: the members of a stack, by their index."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NoReturn, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from paramtree._base.arrays import Array, ArrayType, PyTree, Shape, cast, shape_of, to_host
from paramtree._base.axes import (
    AnyMesh,
    align_leading,
    axis_names,
    count_parts,
    explicit_axes,
    explicit_spec,
    follow_sharding,
    mesh_of,
    on_auto_axes,
    split_on,
    without_axes,
)
from paramtree._base.dtypes import is_floating
from paramtree._base.errors import ArgumentError, ArgumentTypeError, OutOfRangeError
from paramtree._base.messages import Row, listing
from paramtree._base.rows import Spec, last_of_equals, look_up, rows_first, write_rows
from paramtree._exec.device_sets import EQUAL_PATHS
from paramtree._exec.jobs import UpdateJob
from paramtree._exec.overflow import check_overflow
from paramtree._exec.program import Columns, Scalars
from paramtree._exec.regroup import Source, regroup
from paramtree._layout.layout import CACHE_SIZE, Buffers, Cover, Layout
from paramtree._layout.leading import count_members
from paramtree._layout.masks import Mask
from paramtree._layout.pairing import TypesByPath, check_pair, types_by_path, types_within
from paramtree._layout.selectors import Where, require_some, resolve
from paramtree._tree.flatten import flatten, has_hidden_arrays, python_numbers, with_python_numbers
from paramtree._tree.sameness import check_same_settings, may_differ_in_settings
from paramtree._tree.sliceable import Sliceable
from paramtree._update.indexes import Index, IndexLike, IndexType, positions, read_index
from paramtree._update.integers import copy_ints, has_ints
from paramtree._update.sides import Sides

T = TypeVar("T")

_REMEDIES = {
    "take": "Make a stack with pt.stack or jax.vmap, and keep what its members share outside it.",
    "put": "Make a stack with pt.stack or jax.vmap. Leave out what its members share with where=.",
}


def take(stack: T, index: IndexLike) -> T:
    """The members of `stack` at `index`.

    Args:
        stack: Any pytree whose leaves all have the same leading axis, or a scope from `s.stack`.
            The slices of a scope can read their state, and cannot write it.
        index: An int, a slice or an array of ints, which may be traced. A negative one counts from
            the end. A traced one that is out of range gives NaN for floats, and the nearest
            member's value for other leaves.

    Returns:
        A tree in the type of `stack`, in new buffers, whose leaves start with the axes of `index`.
            Where the members are split over devices, so is the first of those axes if it divides.

    Raises:
        StructureError: If a leaf lacks the leading axis.
        OutOfRangeError: For an index that is not traced and has no member.

    Examples:
        >>> pool = {"w": jnp.array([[0.0, 1.0], [2.0, 3.0], [4.0, 5.0]])}
        >>> pt.take(pool, -1)["w"].tolist(), pt.take(pool, [0, 0])["w"].shape
        ([4.0, 5.0], (2, 2))
    """
    if isinstance(stack, Sliceable):
        return stack._slices(partial(take, index=index))
    flat = flatten(stack)
    if has_hidden_arrays(flat):
        raise ArgumentTypeError("take: this tree holds a scope. Take from the scope on its own.")
    require_some(flat.layout, flat.layout.everything, "take")
    found = _read_index("take", index, flat.layout, flat.buffers)
    kind = found.type._replace(is_distinct=False)  # One program serves both.
    members, _ = _take_job(flat.layout, kind)(flat, (), (found.values,))
    return members


def put(
    stack: T,
    index: IndexLike,
    members: PyTree,
    *,
    where: "Where | None" = None,
    donate: bool = False,
) -> T:
    """`stack` with `members` at `index`, in the stack's dtypes, tags and devices.

    Args:
        stack: Any pytree whose leaves all have the same leading axis.
        index: As for `take`. Of equal indexes the last wins. A traced one that is out of range
            writes nothing.
        members: A tree of any type with the same paths. It is one member, which goes to every
            index, or it has one for each, as `take` gives them.
        where: The leaves of `stack` to write. The rest stay, and need no partner.
        donate: Write into the memory of `stack`, which is then used up. The call then takes as
            long for a large stack as for a small one.

    Returns:
        A tree in the type of `stack`. The leaves outside `where` may share their buffers with it.

    Raises:
        StructureError: If a leaf to write lacks the leading axis, or has no partner that fits.
            Without `where`, also if a number, a string or a function differs, as for `stack`.
        OutOfRangeError: As for `take`.
        DonationError: As for `copy`.

    Examples:
        >>> pt.put({"w": jnp.zeros(4)}, [0, -1], {"w": 7.0})
        {'w': Array([7., 0., 0., 7.], dtype=float32)}
    """
    flat = flatten(stack)
    given = flatten(members)
    if numbers := python_numbers(given):  # Where the stack has an array, a number is one member's.
        arrays = {
            path: to_host(path, x) for path, x in numbers.items() if path in flat.layout.index
        }
        given = flatten(with_python_numbers(given, arrays))
    if where is None and may_differ_in_settings(flat, given):
        trees = {"the stack": stack, "the member": members}
        check_same_settings("put", trees, flat.layout.index, "To write only arrays, pass where=.")

    sides = Sides(flat, given, where, EQUAL_PATHS)
    if has_ints(sides):
        sides, is_done = copy_ints("put", sides, _refuse_ints)
        if is_done:
            return sides.target.rebuild(sides.target.buffers)
    flat, given, where, _ = sides
    plan = _plan_put(
        flat.layout, given.layout, resolve(flat.layout, where, "put"), where is not None
    )
    found = _read_index("put", index, plan.cover.layout, plan.cover.pick(flat.buffers))
    check_overflow("put", given, flat, where)
    new, _ = plan.job(flat, (given,), (found.values,), found.type, donate=donate)
    return new


def _refuse_ints(rows: Sequence[Row]) -> NoReturn:
    headline = "put: these Python ints differ, and a stack has room for only one."
    remedy = "Make them arrays before you stack the trees, or leave them out with where=."
    raise ArgumentError(listing(headline, rows, remedy))


def _read_index(what: str, index: IndexLike, layout: Layout, buffers: Buffers) -> Index:
    """The first buffer gives the number of members. The others are checked once, in the trace."""
    shape = shape_of(buffers[0])
    try:
        return read_index(what, index, shape[0] if shape else 0)
    except OutOfRangeError:
        # That buffer may be the one at fault, and then this raises the better error.
        count_members(what, layout, buffers, _REMEDIES[what])
        raise


@lru_cache(CACHE_SIZE)
def _take_job(layout: Layout, kind: IndexType) -> UpdateJob:
    def body(stack: Buffers, sources: Columns, scalars: Scalars, _: None) -> tuple[Buffers, None]:
        n = count_members("take", layout, stack, _REMEDIES["take"])
        index = positions(scalars[0], kind, n)
        return tuple(_take_from(x, index, kind) for x in stack), None

    return UpdateJob("take", body, Cover(layout), resplit=partial(_taken_sharding, kind))


@partial(jax.jit, static_argnums=2)  # Traced once for each shape, and not for each buffer.
def _take_from(x: Array, index: Array, kind: IndexType) -> Array:
    nearest = index if kind.is_in_range else jnp.clip(index, 0, len(x) - 1)
    rows = look_up(x, nearest, mode="clip")
    if not kind.is_in_range and is_floating(x.dtype):
        rows = jnp.where(align_leading(index == nearest, rows), rows, jnp.nan)
    if rows.shape == x.shape and on_auto_axes(x):
        rows = follow_sharding(rows, x)  # The compiler would leave a whole copy on each device.
    mesh = mesh_of(x, index)
    return split_on(rows, _taken_spec(kind, explicit_spec(x), mesh), mesh)


def _taken_sharding(kind: IndexType, sharding: Sharding) -> Sharding:
    if not isinstance(sharding, NamedSharding):
        return sharding
    spec = _taken_spec(kind, tuple(sharding.spec) or (None,), sharding.mesh)
    return sharding.update(spec=PartitionSpec(*spec))


def _taken_spec(kind: IndexType, spec: Spec, mesh: AnyMesh) -> Spec:
    """The axes of the index are split as it is, or else as the members of the stack are."""
    members, *rest = spec
    foreign = {name for entry in kind.spec for name in axis_names(entry)} - explicit_axes(mesh)
    lead = without_axes(kind.spec, foreign)
    if lead and not any(lead) and kind.shape[0] % count_parts(members, mesh) == 0:
        lead = (members, *lead[1:])
    return rows_first(lead, tuple(rest))


class _PutPlan:
    """The job that writes the leaves `mask` of a stack, and the buffers that it takes of that."""

    def __init__(self, stack: Layout, members: Layout, mask: Mask, allow_extra: bool) -> None:
        require_some(stack, mask, "put")
        self._members = members
        self._allow_extra = allow_extra
        self._written = stack.subset(mask)
        self.cover = Cover(stack, mask, "stack")
        self._given = Cover(members, members.paths_in(self._written), "members")
        # A leaf that is not selected may share a buffer with one that is.
        self._keeps_some = len(self._written.paths) < len(self.cover.layout.paths)
        self.job = UpdateJob("put", self._body, self.cover, [self._given])

    def _body(
        self, stack: Buffers, sources: Columns, scalars: Scalars, kind: IndexType
    ) -> tuple[Buffers, None]:
        layout = self.cover.layout
        n = count_members("put", layout, stack, _REMEDIES["put"])
        given = Source(self._given.layout, *sources)
        self._check_members(stack, given, kind.shape)
        index = positions(scalars[0], kind, n)
        if not kind.is_distinct:
            index = last_of_equals(index)

        rows = regroup(self._written, given)
        if self._keeps_some:
            # Only these rows are read and joined again, so the cost stays that of the members.
            old = Source(layout, [look_up(x, index, mode="clip") for x in stack])
            pairs = zip(rows, regroup(self._written, old), strict=True)
            new = [jnp.broadcast_to(cast(x, was.dtype), was.shape) for x, was in pairs]
            rows = regroup(layout, Source(self._written, new), old)
        pairs = zip(stack, rows, strict=True)
        write = partial(write_rows, is_distinct=kind.is_distinct)
        return tuple(write(x, index, cast(row, x.dtype)) for x, row in pairs), None

    def _check_members(self, stack: Buffers, given: Source, lead: Shape) -> None:
        """Raise unless `given` is one member, or has one for each entry of an index of `lead`."""
        layout = self.cover.layout
        ours = types_by_path(layout, stack, layout.paths_in(self._written))
        theirs = types_within(self._members, *given)
        if _is_one_member(ours, theirs):
            lead = ()
        wanted = {path: ArrayType(lead + shape[1:], dtype) for path, (shape, dtype) in ours.items()}
        check_pair(
            "put",
            ("stack[index]" if lead else "a member of the stack", wanted),
            ("members", theirs),
            "To write only part of each member, or from a larger tree, pass where=.",
            unfit_remedy="Pass one member, or one for each entry of the index, in all leaves.",
            allow_extra=self._allow_extra,
        )


_plan_put = lru_cache(CACHE_SIZE)(_PutPlan)


def _is_one_member(stack: TypesByPath, members: TypesByPath) -> bool:
    """The number of axes shows it, since a length may be equal by chance. Most leaves decide."""
    votes = Counter(
        len(members[path].shape) < len(found.shape)
        for path, found in stack.items()
        if path in members
    )
    return votes[True] >= votes[False]
