"""Target networks: `copy` and `polyak`."""

from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from paramtree._base.arrays import Array, PyTree, Scalar, cast, typed_key
from paramtree._base.derivatives import with_gradient_of
from paramtree._base.dtypes import is_floating, is_narrow
from paramtree._base.errors import ArgumentError, ArgumentTypeError
from paramtree._base.messages import listing, shorten
from paramtree._base.tracing import is_tracer
from paramtree._exec.flat import AnyFlat, Flat
from paramtree._exec.jobs import UpdateJob
from paramtree._exec.overflow import check_overflow, may_overflow
from paramtree._exec.program import Scalars
from paramtree._layout.layout import Buffers, Layout
from paramtree._layout.masks import both, complement
from paramtree._layout.selectors import IS_RNG, Planner, Where, require_some, resolve
from paramtree._tree.direct import DirectCall, NeedsJob
from paramtree._tree.flatten import flatten, has_python_ints
from paramtree._update.blend import blend
from paramtree._update.elementwise import Update, update_job
from paramtree._update.integers import among_arrays, copy_ints
from paramtree._update.period import Phase, is_due, phase_of
from paramtree._update.rounding import round_stochastic

T = TypeVar("T")


# The modes of a blending update: the numbers of its masks.
BLEND = 0
COPY = 1
KEEP = 2


def copy(
    target: T,
    *,
    source: PyTree,
    where: "Where | None" = None,
    step: ArrayLike | None = None,
    every: int = 1,
    donate: bool = False,
) -> T:
    """`target` with the values of `source`, in the target's dtypes, tags and devices.

    Python ints are copied too, where `source` has them. Bools and a module's floats stay.

    Args:
        target: Any pytree.
        source: A tree of any type with the same paths and shapes.
        where: The leaves of `target` to write. The rest stay, and need no partner.
        step: With it, the copy happens only where `step % every == 0`. It may be traced.
        every: The period.
        donate: Reuse the memory of the leaves that are written. `target` is then used up.

    Returns:
        A tree in the type of `target`. The written leaves share no buffer with `source`, and the
            others may share theirs with `target`.

    Raises:
        StructureError: If a leaf to write has no partner, or one of another shape or kind of dtype.
            Without `where`, also if `source` has more leaves.
        DonationError: If a tree was donated before, or a buffer to donate stands twice in the call.
        ArgumentError: If a value is too large for its new dtype. Inside `jit` it becomes infinite.

    Examples:
        >>> p = pt.Params({"QNet/w": 1.0, "QNetT/w": 0.0})
        >>> p = pt.copy(p, source=p.scope("QNet").prefixed("QNetT"), where="QNetT")
        >>> float(p["QNetT/w"])
        1.0
    """
    phase = None if step is None and every == 1 else phase_of(step, every, "copy")
    if type(target) is dict and type(source) is dict and where is None:
        direct: T | None = _direct_copy(target, source, (phase,), every, donate)
        if direct is not None:
            return direct
    flat = flatten(target)
    given = flatten(source)
    if has_python_ints(flat) or has_python_ints(given):
        flat, given, where, is_done = copy_ints("copy", flat, given, where, phase, every)
        if is_done:
            return flat.rebuild(flat.buffers)
    job = _plan_copy.given(where)(flat.layout, given.layout, where, every)
    check_overflow("copy", given, flat, where)
    new, _ = job(flat, (given,), (phase,), donate=donate)
    return new


def polyak(
    target: T,
    *,
    source: PyTree,
    tau: ArrayLike,
    where: "Where | None" = None,
    hard: "Where | None" = None,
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
            be traced.
        where: The leaves of `target` to write. The rest stay, and need no partner.
        hard: Those of them to copy instead of blending, such as `pt.tagged("state")`.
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
    """
    phase = None if step is None and every == 1 else phase_of(step, every, "polyak")
    if type(tau) is not float or not 0 <= tau <= 1:
        tau = _check_tau(tau)
    if type(target) is dict and type(source) is dict and where is None and hard is None:
        direct: T | None = _direct_polyak(target, source, (phase, tau, key), every, donate)
        if direct is not None:
            return direct
    flat = flatten(target)
    given = flatten(source)
    # At 0 and 1 nothing is rounded, so a narrow target needs no key. For a target that is not
    # narrow the flag stays off, so that one program serves every `tau`.
    is_exact = type(tau) is float and tau in (0, 1)
    allow_narrow = key is not None or (is_exact and any(map(is_narrow, flat.dtypes())))
    if has_python_ints(flat) or has_python_ints(given):
        hard = among_arrays(flat, hard, "polyak: hard=")
        flat, given, where, is_done = copy_ints("polyak", flat, given, where, phase, every)
        if is_done:
            return flat.rebuild(flat.buffers)
    plan = _plan_polyak.given(where, hard)
    job = plan(flat.layout, given.layout, where, hard, every, allow_narrow)
    check_overflow("polyak", given, flat, where)
    new, _ = job(flat, (given,), (phase, tau, key), donate=donate)
    return new


@dataclass(frozen=True)
class Copy(Update):
    every: int

    def prepare(self, *scalars: Phase) -> tuple[Scalars, None]:
        (phase,) = scalars
        return (is_due(phase, self.every),), None

    def apply(self, mode: int, position: int, old: Array, *operands: Any) -> Array:
        source, due = operands
        new = cast(source, old.dtype)
        return new.copy() if due is None else jnp.where(due, new, old)


@dataclass(frozen=True)
class _Polyak(Copy):
    allow_narrow: bool

    def check(self, layout: Layout, modes: list[int], old: Buffers) -> None:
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
        step, tau, key = scalars
        seed = None if key is None else jax.random.bits(typed_key(key, "polyak"), (2,), jnp.uint32)
        return (is_due(step, self.every), tau, seed), None

    def apply(self, mode: int, position: int, old: Array, *operands: Any) -> Array:
        new, due, tau, seed = operands
        if mode == KEEP:
            return old
        if mode == BLEND and is_floating(old.dtype):
            mixed = blend(old, new, tau)
            if seed is not None and is_narrow(old.dtype):
                noisy = round_stochastic(mixed.astype(jnp.float32), old.dtype, seed, position)
                mixed = jnp.where(tau == 1, mixed, noisy.astype(mixed.dtype))
            new = mixed.astype(old.dtype)
            if mixed.dtype != old.dtype:  # The way there and back can change the bits of a NaN.
                new = with_gradient_of(new, jnp.where(tau == 0, old, new))
        return super().apply(mode, position, old, new, due)


@Planner
def _plan_copy(target: Layout, source: Layout, where: "Where | None", every: int) -> UpdateJob:
    mask = resolve(target, where, "copy")
    require_some(target, mask, "copy")
    return update_job(
        Copy("copy", int(every)), (mask,), target, source, allow_extra=where is not None
    )


@Planner
def _plan_polyak(
    target: Layout,
    source: Layout,
    where: "Where | None",
    hard: "Where | None",
    every: int,
    allow_narrow: bool,
) -> UpdateJob:
    mask = resolve(target, where, "polyak")
    require_some(target, mask, "polyak")
    is_hard = resolve(target, () if hard is None else hard, "polyak: hard=")
    is_rng = resolve(target, IS_RNG, "polyak")
    moved = both(mask, complement(is_rng))
    masks = {
        BLEND: both(moved, complement(is_hard)),
        COPY: both(moved, is_hard),
        KEEP: both(mask, is_rng),
    }
    update = _Polyak("polyak", int(every), allow_narrow)
    return update_job(update, tuple(masks.values()), target, source, allow_extra=where is not None)


def _traced_copy(target: T, source: PyTree, scalars: Scalars, every: int) -> T:
    flat, given = _flatten_for_direct_call(target, source)
    job = _plan_copy.given()(flat.layout, given.layout, None, every)
    new, _ = job(flat, (given,), scalars)
    return new


def _traced_polyak(target: T, source: PyTree, scalars: Scalars, every: int) -> T:
    flat, given = _flatten_for_direct_call(target, source)
    _phase, _tau, key = scalars
    job = _plan_polyak.given()(flat.layout, given.layout, None, None, every, key is not None)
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


def _check_tau(tau: ArrayLike) -> Scalar:
    """A tracer or a Python float: every concrete `tau` then runs the same program."""
    if type(tau) is not float:
        dtype = getattr(tau, "dtype", None) or np.asarray(tau).dtype
        real = jnp.issubdtype(dtype, jnp.floating) or jnp.issubdtype(dtype, jnp.integer)
        if not real or np.ndim(tau):
            raise ArgumentTypeError(f"polyak: tau is one real number, not {shorten(repr(tau))}.")
        if is_tracer(tau):
            return tau
        tau = float(np.asarray(tau))
    if not 0 <= tau <= 1:
        raise ArgumentError(
            f"polyak: tau must be from 0 to 1, not {tau}. It is the share of the source, like "
            "0.005."
        )
    return tau
