"""A donating update needs no second copy of the tree."""

import jax
import pytest

import paramtree as pt
from tests.helpers import addresses, both_forms, random_tree

pytestmark = [pytest.mark.core, pytest.mark.optimized]

SHAPES = {f"l{i}/{name}": s for i in range(4) for name, s in (("w", (128, 128)), ("b", (128,)))}
NBYTES = 4 * 4 * (128 * 128 + 128)
ADAM = pt.Optimizer(pt.optim.adam(1e-3))
WORK = {
    "polyak": (pt.clone, lambda old, new, **kw: pt.polyak(old, source=new, tau=0.1, **kw)),
    "adam": (ADAM.init, ADAM.step),
}


@both_forms
@pytest.mark.parametrize(("start", "update"), WORK.values(), ids=WORK)
def test_the_result_takes_the_place_of_what_is_donated(form, start, update):
    state, other = start(form(random_tree(0, **SHAPES))), form(random_tree(1, **SHAPES))
    memory = jax.jit(update, donate_argnums=0).lower(state, other).compile().memory_analysis()
    assert memory.alias_size_in_bytes == sum(x.nbytes for x in jax.tree.leaves(state))
    assert memory.temp_size_in_bytes < NBYTES / 100
    state = update(state, other)  # The first counter may stand in NumPy's memory, not XLA's.
    before = addresses(state)
    assert addresses(update(state, other, donate=True)) == before
