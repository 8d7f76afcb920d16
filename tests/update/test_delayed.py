import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import paramtree as pt
from tests.helpers import addresses, both_forms, raises

pytestmark = pytest.mark.core


@both_forms
@pytest.mark.parametrize("scanned", [False, True])
@pytest.mark.parametrize(
    ("size", "from_stale", "expected"),
    [
        (4, False, [0, 0, 0, 0, 1, 2, 3, 4]),
        (4, True, [0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2]),
        (1, False, [0, 1, 2]),
    ],
)
def test_the_stale_reads_of_oneflow(form, scanned, size, from_stale, expected):
    def step(carry, _):
        live, stale = carry
        live = pt.map(lambda x: x + 1, stale.value if from_stale else live)
        return (live, stale.push(live)), stale.value["w"]

    live = form({"w": 0.0, "v": 0.0})
    carry, seen = (live, pt.Delayed.of(live, size)), []
    if scanned:
        seen = lax.scan(step, carry, length=len(expected))[1].tolist()
    while len(seen) < len(expected):
        carry, value = step(carry, None)
        seen.append(value)
    assert seen == expected


@pytest.mark.parametrize("size", [2, 32])
def test_a_push_writes_one_slot(size):
    tree = {"w": jnp.ones(1000)}
    before = pt.Delayed.of(tree, size)
    assert len(addresses(before.push(tree).slots) - addresses(before.slots)) == 1

    compiled = jax.jit(pt.Delayed.push, donate_argnums=0).lower(before, tree).compile()
    entry = compiled.as_text().partition("ENTRY")[2]
    assert len(re.findall(r"= f32\[1000\]\S* (?:copy|fusion|select)", entry)) <= 1
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * 4000 + 200 * size


def test_bad_input_raises():
    with raises(ValueError, "1 or more"):
        pt.Delayed.of({"w": 0.0}, 0)
    with raises(ValueError, "Delayed.push", "w", "(2,)"):
        pt.Delayed.of({"w": 0.0}, 2).push({"w": jnp.ones(2)})
