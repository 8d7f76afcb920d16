import re
from collections import OrderedDict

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


def test_a_ring_has_a_largest_size():
    with raises(ValueError, "up to 1,024"):
        pt.Delayed.of({"w": 0.0}, 10**9)


@both_forms
@pytest.mark.parametrize("through", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_stacked_rings_and_averages_are_sent_to_vmap(form, through):
    members = [form({"w": jnp.full(3, n, float), "v": 0.0}) for n in range(3)]
    rings = pt.stack([pt.Delayed.of(tree, 2) for tree in members])
    averages = pt.stack([pt.MovingAverage.of(tree, 0.9) for tree in members])
    new = pt.stack(members[::-1])
    for call, holder, expected in (
        (lambda ring, _: ring.value, rings, [0, 1, 2]),
        (lambda ring, tree: ring.push(tree).push(tree).value, rings, [2, 1, 0]),
        (lambda average, tree: average.update(tree).value, averages, [2, 1, 0]),
    ):
        with raises(ValueError, "population", "jax.vmap"):
            through(call)(holder, new)
        assert through(jax.vmap(call))(holder, new)["w"].tolist() == [[n] * 3 for n in expected]


def test_editing_the_value_leaves_the_ring_alone():
    ring = pt.Delayed.of({"fc": {"w": jnp.zeros(())}}, 2)
    ring.value["fc"]["w"] = 1.0
    assert ring.value["fc"]["w"] == 0


def test_a_push_on_a_gpu_has_no_branch_and_the_same_result(monkeypatch):
    def branches(fn, *args):
        text = jax.export.export(jax.jit(fn), platforms=["cuda"])(*args).mlir_module()
        return re.findall(r"stablehlo\.(case|if|while)", text)

    def fill(ring):
        return lax.scan(
            lambda ring, w: (ring.push({"w": w}), ring.value["w"]), ring, jnp.arange(8.0)
        )

    ring = pt.Delayed.of({"w": -1.0}, 5)
    # Older versions of JAX lower the choice of a platform to cases with a constant index.
    choice = branches(lambda: lax.platform_dependent(cpu=lambda: 0, default=lambda: 1))
    assert branches(pt.Delayed.push, ring, {"w": 1.0}) == choice
    monkeypatch.setattr(lax, "platform_dependent", lambda *args, cpu, default: default(*args))
    assert fill(ring)[1].tolist() == [-1] * 5 + [0, 1, 2]


def test_a_python_int_comes_from_a_tree_of_another_type_too():
    stale = pt.Delayed.of({"n": 0, "w": 0.0}, buffer_size=1)
    assert stale.push(OrderedDict(w=2.0, n=5)).value == {"n": 5, "w": 2.0}


def test_a_traced_cursor_cannot_choose_among_python_ints():
    def second_last(number):
        ring = pt.Delayed.of({"n": number(0), "w": 0.0}, buffer_size=2)
        return ring.push({"n": number(1), "w": 1.0}).push({"n": number(2), "w": 2.0}).value

    assert second_last(int) == {"n": 1, "w": 1.0}
    with raises(ValueError, "Delayed.push", "traced cursor", "jnp.asarray"):
        jax.jit(lambda: second_last(int))()
    assert jax.jit(lambda: second_last(jnp.asarray))() == {"n": 1, "w": 1.0}

    ring = pt.Delayed.of({"n": 0, "w": 0.0}, buffer_size=2).push({"n": 1, "w": 1.0})
    with raises(ValueError, "Delayed.value", "traced cursor"):
        jax.jit(lambda cursor: pt.Delayed(ring.slots, cursor).value)(ring.cursor)
