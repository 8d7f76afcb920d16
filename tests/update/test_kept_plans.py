"""What a repeated call keeps from the last one never reaches the caller."""

import jax.numpy as jnp

import paramtree as pt


def test_editing_a_ravel_index_does_not_change_the_next():
    tree = {"a": jnp.ones(2), "b": jnp.ones((2, 3))}
    pt.ravel_index(tree).clear()
    assert pt.ravel_index(tree) == {"a": slice(0, 2), "b": slice(2, 8)}


def test_each_read_of_a_store_has_its_own_containers_and_the_newest_values():
    store = pt.Store({"fc": {"w": 0.0}})
    for version in range(3):
        _, first = store.read()
        first["fc"].clear()
        assert store.read() == (version, {"fc": {"w": version}})
        store.write({"fc": {"w": version + 1.0}})
