"""Which way work runs."""

from typing import NamedTuple

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

from paramtree._exec.route import Route, route
from tests.helpers import named

INLINE, ONE, STEPS = Route.INLINE, Route.ONE_PROGRAM, Route.STEP_BY_STEP


class Elsewhere(NamedTuple):
    """The sharding of a device that this machine lacks. The first GPU has the CPU's id, 0."""

    device_set: frozenset


def shardings():
    cpus = jax.devices("cpu")
    cpu, other = (jax.device_put(0, device).sharding for device in cpus[:2])
    mesh, half, backwards = (Mesh(np.array(d), ("data",)) for d in (cpus, cpus[:4], cpus[::-1]))
    return {
        "cpu": cpu,
        "other": other,
        "pinned": cpu.with_memory_kind("pinned_host"),
        "gpu": Elsewhere(frozenset(["cuda:0"])),
        "split": named(mesh, "data"),
        "whole": named(mesh),
        "half": named(half, "data"),
        "backwards": named(backwards, "data"),
    }


@pytest.mark.parametrize(
    ("traced", "places", "leaves", "expected"),
    [
        (True, "cpu cpu", 2, INLINE),
        (True, "gpu cpu", 5000, INLINE),
        (True, "split", None, INLINE),
        (False, "", 0, ONE),
        (False, "cpu cpu", 2, ONE),
        (False, "gpu gpu", 2, ONE),
        (False, "cpu pinned", 2, ONE),
        (False, "split whole", 2, ONE),
        (False, "cpu", 192, ONE),
        (False, "cpu", 193, STEPS),
        (False, "gpu", 193, STEPS),
        (False, "split", 193, STEPS),
        (False, "gpu cpu", 2, STEPS),
        (False, "cpu gpu", 2, STEPS),
        (False, "cpu other", 2, STEPS),
        (False, "split cpu", 2, STEPS),
        (False, "split half", 2, STEPS),
        (False, "split backwards", 2, STEPS),
        # Work that holds a user's code cannot be cut.
        (False, "cpu", None, ONE),
        (False, "gpu cpu", None, ONE),
    ],
)
def test_the_route_follows_from_the_shardings_and_the_leaves(traced, places, leaves, expected):
    known = shardings()
    assert route(traced, [known[name] for name in places.split()], leaves) is expected
