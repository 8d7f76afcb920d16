import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import paramtree as pt
from tests.helpers import addresses, both_forms, raises

pytestmark = pytest.mark.core

increment = jax.jit(lambda tree: jax.tree.map(lambda x: x + 1, tree), donate_argnums=0)


def zeros():
    return pt.Params({"a": jnp.zeros(500), "b": jnp.zeros((3, 3)), "n": 0})


@both_forms
def test_readers_see_whole_versions_while_the_writer_donates(form):
    tree, last = form(zeros()), 2000
    store = pt.Store(tree)

    def read():
        version, seen = -1, 0
        while version < last:
            version, held = store.read(min_version=version + 1, timeout=30)
            assert all((np.asarray(x) == version).all() for x in jax.tree.leaves(held))
            seen += 1
        return seen

    with ThreadPoolExecutor(3) as pool:
        readers = [pool.submit(read) for _ in range(3)]
        for version in range(1, last + 1):
            tree = increment(tree)
            assert store.write(tree) == version
        assert all(reader.result() > 10 for reader in readers)


def test_concurrent_updates_lose_nothing_and_may_donate():
    store = pt.Store(zeros())
    _, first = store.read()
    with ThreadPoolExecutor(4) as pool:
        versions = list(pool.map(lambda _: store.update(increment), range(400)))
    assert sorted(versions) == list(range(1, 401))
    assert (store.read()[1]["n"], first["n"]) == (400, 0)


def test_a_read_copies_nothing_and_old_versions_are_freed():
    store = pt.Store({"w": jnp.zeros(3), "note": "old"})
    (_, a), (_, b) = store.read(), store.read()
    assert addresses(a["w"]) == addresses(b["w"])
    old = weakref.ref(a.pop("w"))
    assert "w" in store.read()[1]
    del a, b
    store.write({"w": jnp.ones(3), "note": "new"})
    assert old() is None
    assert store.read()[1]["note"] == "new"


def test_a_wait_that_runs_out_raises():
    with raises(TimeoutError, "version 1", "is at 0"):
        pt.Store(zeros()).read(min_version=1, timeout=0.01)


def test_a_failed_write_changes_nothing():
    store = pt.Store(zeros())
    with raises(ValueError, "Store.write", "n"):
        store.write(zeros().drop("n"))
    with raises(ValueError, "transform"):
        jax.jit(store.write)(zeros())
    assert store.read() == (0, zeros())
    with raises(ValueError, "undo"):
        store.update(lambda tree: (store.write(tree), tree)[1])
