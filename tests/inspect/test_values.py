import jax
import jax.numpy as jnp
import numpy as np
import pytest

import paramtree as pt
from paramtree._inspect.command import main
from tests.helpers import both_forms, raises, random_tree

pytestmark = pytest.mark.core


@both_forms
def test_stats_are_numpys(form):
    tree = pt.merge(
        random_tree(dtype=jnp.bfloat16), {"n": np.int32([1, 2]), "huge": np.float32([3e30, 4e30])}
    )
    found = jax.jit(pt.stats)(form(pt.merge(tree, {"key": jax.random.key(0)})))
    assert set(found) == set(tree)
    for path, x in tree.items():
        x = np.float64(x)
        np.testing.assert_allclose(
            found[path], [np.linalg.norm(x), x.mean(), x.min(), x.max(), 0], rtol=1e-5
        )
    assert pt.stats({"w": np.array([np.nan, np.inf, 0])})["w"].nonfinite == 2


@both_forms
def test_check_finite_names_the_paths(form):
    good = pt.Params({"fine": jnp.ones(2), "bad": jnp.ones(3), "n": 1, "key": jax.random.key(0)})
    assert pt.check_finite(form(good)) is None
    with raises(ValueError, "1 leaf", "bad  1 NaN and 2 infinite, of 3"):
        pt.check_finite(form(good.set({"bad": np.array([np.nan, np.inf, -np.inf])})))
    with raises(ValueError, "pt.stats"):
        jax.jit(pt.check_finite)(good)


A = {
    "gone": 1.0,
    "shape": np.ones(2),
    "dtype": np.float32(1),
    "w": np.array([1, np.nan, np.inf]),
    "n": np.int64(2**60),
    "nan": 0.0,
}
B = {
    "new": 1.0,
    "shape": np.ones(3),
    "dtype": np.float16(1),
    "w": np.array([-2, np.nan, np.inf]),
    "n": np.int64(2**60 + 1),
    "nan": np.nan,
}


def test_diff_finds_every_kind_of_change():
    found = pt.diff(A | {"key": jax.random.key(0)}, B | {"key": jax.random.key(1)})
    assert (found.added, found.removed) == (("new",), ("gone",))
    assert (found.reshaped, found.retyped) == (
        {"shape": ((2,), (3,))},
        {"dtype": (np.float32, np.float16)},
    )
    assert found.moved == pytest.approx({"key": np.inf, "n": 1, "nan": np.nan, "w": 3}, nan_ok=True)
    assert found


def test_diff_is_false_where_only_tags_and_packing_differ():
    assert not pt.diff(pt.pack(random_tree().freeze("fc1")), random_tree().to_nested())
    assert not pt.diff(B, B)


def test_the_command_shows_and_compares_files(tmp_path, capsys):
    a, again, b = (str(tmp_path / name) for name in ("a.safetensors", "a", "b.safetensors"))
    for file, tree in ((a, A), (again, A), (b, B)):
        pt.save(file, tree)
    for argv, status, phrase in (
        (["show", again, "--depth", "1"], 0, "int64"),
        (["diff", a, again], 0, "no differences"),
        (["diff", again, b], 1, "1 added, 1 removed, 1 reshaped, 1 retyped, 3 moved"),
        (["diff", a, b + "x"], 2, "no such file"),
    ):
        assert main(argv) == status
        assert phrase in capsys.readouterr()[status == 2]
