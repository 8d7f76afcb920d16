"""Target networks: `copy` and `polyak`."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from paramtree._base.arrays import AnyArray, Array, PyTree, array_argument, cast, typed_key
from paramtree._base.axes import align_leading
from paramtree._base.derivatives import with_gradient_of
from paramtree._base.devices import to_numpy
from paramtree._base.dtypes import is_floating, is_narrow
from paramtree._base.errors import ArgumentError, ArgumentTypeError
from paramtree._base.messages import listing, shorten
from paramtree._base.tracing import is_tracer
from paramtree._exec.device_sets import EQUAL_PATHS, Partners
from paramtree._exec.flat import AnyFlat, Flat
from paramtree._exec.jobs import UpdateJob
from paramtree._exec.overflow import check_overflow, may_overflow
from paramtree._exec.program import Scalars
from paramtree._layout.layout import Buffers, Layout
from paramtree._layout.leading import check_lead
from paramtree._layout.masks import Mask, both, complement
from paramtree._layout.selectors import IS_RNG, Planner, Where, require_some, resolve
from paramtree._tree.direct import DirectCall, NeedsJob
from paramtree._tree.flatten import flatten
from paramtree._update.blend import blend, choose
from paramtree._update.elementwise import Update, update_job
from paramtree._update.integers import among_arrays, are_ints_due, copy_ints, has_ints
from paramtree._update.rounding import round_stochastic
from paramtree._update.sides import read_sides
from paramtree._update.timing import Timing, read_timing

T = TypeVar("T")


# The modes of a blending update: the numbers of its masks.
BLEND = 0
COPY = 1
KEEP = 2


def copy(
    target: T,
    *,
    source: PyTree = None,
    scopes: Mapping[str, str] | None = None,
    where: "Where | None" = None,
    when: ArrayLike | None = None,
    step: ArrayLike | None = None,
    every: int = 1,
    donate: bool = False,
) -> T:
    """`target` with the values of `source`, in the target's dtypes, tags and devices.

    Python ints are copied too, where `source` has them. Bools and a module's floats stay.

    Args:
        target: Any pytree.
        source: A tree of any type with the same paths and shapes.
        scopes: From each scope of `target` to write, to the scope of `source` to read. `source`
            is then `target` itself unless it is given. All reads come before any write.
        where: The leaves of `target` to write. The rest stay, and need no partner.
        when: A bool, which may be traced. Where it is false, every bit of `target` stays. An
            array of bools runs along the leading axes of each leaf that is written.
        step: With it, the copy happens only where `step % every == 0`. It may be traced.
        every: The period.
        donate: Reuse the memory of the leaves that are written. `target` is then used up.

    Returns:
        A tree in the type of `target`. The written leaves share no buffer with `source`, and the
            others may share theirs with `target`.

    Raises:
        StructureError: If a leaf to write has no partner, or one of another shape or kind of dtype.
            Without `where`, also if `source` has more leaves. Also if a leaf to write lacks the
            leading axes of `when`.
        DonationError: If a tree was donated before, or a buffer to donate stands twice in the call.
        ArgumentError: If a value is too large for its new dtype. Inside `jit` it becomes infinite.

    Examples:
        >>> p = pt.Params({"QNet/w": 1.0, "QNetT/w": 0.0})
        >>> p = pt.copy(p, scopes={"QNetT": "QNet"})
        >>> float(p["QNetT/w"])
        1.0
        >>> done = jnp.array([False, True])
        >>> pt.copy({"time": jnp.array([7, 9])}, source={"time": jnp.zeros(2, int)}, when=done)
        {'time': Array([7, 0], dtype=int32)}
    """
    timing = read_timing("copy", when, step, every)
    if type(target) is dict and type(source) is dict and where is None and scopes is None:
        direct: T | None = _direct_copy(target, source, timing, every, donate)
        if direct is not None:
            return direct
    sides = read_sides("copy", target, source, where, scopes)
    if has_ints(sides):
        sides, is_done = copy_ints("copy", sides, partial(are_ints_due, "copy", timing, every))
        if is_done:
            return sides.target.rebuild(sides.target.buffers)
    flat, given, where, partners = sides
    job = _plan_copy.given(where)(flat.layout, given.layout, where, partners, every)
    check_overflow("copy", given, flat, where, partners.scopes)
    new, _ = job(flat, (given,), tuple(timing), donate=donate)
    return new


def polyak(
    target: T,
    *,
    source: PyTree = None,
    tau: ArrayLike,
    scopes: Mapping[str, str] | None = None,
    where: "Where | None" = None,
    hard: "Where | None" = None,
    when: ArrayLike | None = None,
    step: ArrayLike | None = None,
    every: int = 1,
    key: jax.Array | None = None,
    donate: bool = False,
) -> T:
    """`target + tau * (source - target)`, leaf by leaf. Leaves that are not floating are copied.

    Leaves with the tag `rng` always stay, so that a target does not repeat its source's dropout.

    Args:
        target: Any pytree. The result has its type, dtypes, tags and devices.
        source: A tree of any type with the same paths and shapes.
        tau: From 0, which changes no bit of a blended leaf, to 1, which is an exact copy. It may
            be traced. An array runs along the leading axes of each leaf that is written.
        scopes: From each scope of `target` to write, to the scope to read, as for `copy`.
        where: The leaves of `target` to write. The rest stay, and need no partner.
        hard: Those of them to copy instead of blending, such as `pt.tagged("state")`.
        when: Update only where this bool or array of bools is true, as for `copy`.
        step: With it, the update happens only where `step % every == 0`. It may be traced.
        every: The period.
        key: A new random key for each call, to round 16-bit targets without bias. They stall
            otherwise, so blending them without it raises.
        donate: Reuse the memory of the leaves that are written. `target` is then used up.

    Returns:
        The next target. The written leaves share no buffer with `source`, and the others may share
            theirs with `target`.

    Raises:
        StructureError: If the trees do not pair, as for `copy`.
        ArgumentTypeError: If a leaf of 16 bits or fewer would be blended without `key`.
        DonationError: As for `copy`.

    Examples:
        >>> float(pt.polyak({"w": 0.0}, source={"w": 8.0}, tau=0.25)["w"])
        2.0
        >>> nets = {"critic": 8.0, "target": 0.0}
        >>> pt.polyak(nets, scopes={"target": "critic"}, tau=0.25)["target"]
        Array(2., dtype=float32)
    """
    timing = read_timing("polyak", when, step, every)
    if type(tau) is not float or not 0 <= tau <= 1:
        tau = _check_tau(tau)
    scalars = (*timing, tau, key)
    takes_all = where is None and hard is None and scopes is None
    if type(target) is dict and type(source) is dict and takes_all:
        direct: T | None = _direct_polyak(target, source, scalars, every, donate)
        if direct is not None:
            return direct
    sides = read_sides("polyak", target, source, where, scopes)
    if has_ints(sides):
        hard = among_arrays(sides.target, hard, "polyak: hard=")
        sides, is_done = copy_ints("polyak", sides, partial(are_ints_due, "polyak", timing, every))
        if is_done:
            return sides.target.rebuild(sides.target.buffers)
    flat, given, where, partners = sides
    # At 0 and 1 nothing is rounded, so a narrow target needs no key. For a target that is not
    # narrow the flag stays off, so that one program serves every `tau`.
    is_exact = type(tau) is float and tau in (0, 1)
    allow_narrow = key is not None or (is_exact and any(map(is_narrow, flat.dtypes())))
    plan = _plan_polyak.given(where, hard)
    job = plan(flat.layout, given.layout, where, hard, partners, every, allow_narrow)
    check_overflow("polyak", given, flat, where, partners.scopes)
    new, _ = job(flat, (given,), scalars, donate=donate)
    return new


@dataclass(frozen=True)
class Copy(Update):
    every: int

    def check(self, layout: Layout, modes: list[int], old: Buffers, *scalars: Any) -> None:
        self._check_axes("when", Timing(*scalars).when, layout, old)

    def _check_axes(self, name: str, value: ArrayLike | None, layout: Layout, old: Buffers) -> None:
        """Raise unless the axes of the argument `name` are the leading ones of each leaf."""
        if value is not None and (lead := jnp.shape(value)):
            needed = f"the leading axes of {name}=, {lead}"
            remedy = f"Leave the others out with where=, or pass one value as {name}=."
            check_lead(self.what, layout, old, lead, needed, remedy)

    def prepare(self, *scalars: Any) -> tuple[Scalars, None]:
        return (Timing(*scalars).is_due(self.every),), None

    def apply(self, mode: int, position: int, old: Array, *operands: Any) -> Array:
        source, due = operands
        new = cast(source, old.dtype)
        if due is None:
            return new.copy()
        return choose(align_leading(due, old), new, old)


@dataclass(frozen=True)
class _Polyak(Copy):
    allow_narrow: bool

    def check(self, layout: Layout, modes: list[int], old: Buffers, *scalars: Any) -> None:
        _phase, when, tau, _key = scalars
        self._check_axes("when", when, layout, old)
        self._check_axes("tau", tau, layout, old)
        rows = [
            (layout.paths[i], str(x.dtype))
            for group, mode, x in zip(layout.groups, modes, old, strict=True)
            for i in group
            if mode == BLEND and is_narrow(x.dtype) and not self.allow_narrow
        ]
        if rows:
            headline = (
                "polyak: a target of 16 bits or fewer stalls, because small steps round to nothing."
            )
            remedy = (
                "Keep a float32 target, pt.clone(params, dtype=jnp.float32), or pass key= for "
                "stochastic rounding."
            )
            raise ArgumentTypeError(listing(headline, rows, remedy))

    def prepare(self, *scalars: Any) -> tuple[Scalars, None]:
        phase, when, tau, key = scalars
        seed = None if key is None else jax.random.bits(typed_key(key, "polyak"), (2,), jnp.uint32)
        return (Timing(phase, when).is_due(self.every), tau, seed), None

    def apply(self, mode: int, position: int, old: Array, *operands: Any) -> Array:
        new, due, tau, seed = operands
        if mode == KEEP:
            return old
        if mode == BLEND and is_floating(old.dtype):
            tau = align_leading(tau, old)
            mixed = blend(old, new, tau)
            if seed is not None and is_narrow(old.dtype):
                noisy = round_stochastic(mixed.astype(jnp.float32), old.dtype, seed, position)
                mixed = jnp.where(tau == 1, mixed, noisy.astype(mixed.dtype))
            new = mixed.astype(old.dtype)
            if mixed.dtype != old.dtype:  # The way there and back can change the bits of a NaN.
                new = with_gradient_of(new, choose(tau == 0, old, new))
        return super().apply(mode, position, old, new, due)


@Planner
def _plan_copy(
    target: Layout, source: Layout, where: "Where | None", partners: Partners, every: int
) -> UpdateJob:
    mask = _written("copy", target, where, partners)
    update = Copy("copy", int(every))
    return update_job(
        update, (mask,), target, source, allow_extra=where is not None, partners=partners
    )


@Planner
def _plan_polyak(
    target: Layout,
    source: Layout,
    where: "Where | None",
    hard: "Where | None",
    partners: Partners,
    every: int,
    allow_narrow: bool,
) -> UpdateJob:
    mask = _written("polyak", target, where, partners)
    is_hard = resolve(target, () if hard is None else hard, "polyak: hard=")
    is_rng = resolve(target, IS_RNG, "polyak")
    moved = both(mask, complement(is_rng))
    masks = {
        BLEND: both(moved, complement(is_hard)),
        COPY: both(moved, is_hard),
        KEEP: both(mask, is_rng),
    }
    update = _Polyak("polyak", int(every), allow_narrow)
    return update_job(
        update,
        tuple(masks.values()),
        target,
        source,
        allow_extra=where is not None,
        partners=partners,
    )


def _written(what: str, target: Layout, where: "Where | None", partners: Partners) -> Mask:
    mask = both(partners.scopes.in_target(target, what), resolve(target, where, what))
    require_some(target, mask, what)
    return mask


def _traced_copy(target: T, source: PyTree, scalars: Scalars, every: int) -> T:
    flat, given = _flatten_for_direct_call(target, source)
    job = _plan_copy.given()(flat.layout, given.layout, None, EQUAL_PATHS, every)
    new, _ = job(flat, (given,), scalars)
    return new


def _traced_polyak(target: T, source: PyTree, scalars: Scalars, every: int) -> T:
    flat, given = _flatten_for_direct_call(target, source)
    *_, key = scalars
    plan = _plan_polyak.given()
    job = plan(flat.layout, given.layout, None, None, EQUAL_PATHS, every, key is not None)
    new, _ = job(flat, (given,), scalars)
    return new


def _flatten_for_direct_call(target: T, source: PyTree) -> tuple[Flat[T], AnyFlat]:
    flat = flatten(target)
    given = flatten(source)
    if may_overflow(given, flat):  # Only outside a trace can the values be checked.
        raise NeedsJob
    return flat, given


# `copy` never reads its target, whose buffers must still be donated and give the device.
_direct_copy = DirectCall(_traced_copy, keep_unused=True)
_direct_polyak = DirectCall(_traced_polyak, keep_unused=True)


def _check_tau(tau: ArrayLike) -> float | AnyArray:
    """One concrete number becomes a Python float, so that all of them run the same program."""
    given = array_argument(tau)
    if not jnp.issubdtype(given.dtype, jnp.floating) and not jnp.issubdtype(
        given.dtype, jnp.integer
    ):
        raise ArgumentTypeError(
            f"polyak: tau is one real number, or an array of them, not {shorten(repr(tau))}."
        )
    if is_tracer(given):
        return given
    values = to_numpy(given).astype(float)
    outside = values[~((values >= 0) & (values <= 1))]  # A NaN too.
    if outside.size:
        raise ArgumentError(
            f"polyak: tau must be from 0 to 1, not {outside[0]}. It is the share of the source, "
            "like 0.005."
        )
    return values if values.ndim else float(values)
