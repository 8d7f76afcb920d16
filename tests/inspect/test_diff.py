import argparse
import collections
import dataclasses
import enum
import pickle
import tracemalloc

import jax
import numpy as np
import pytest

import paramtree as pt
from paramtree._inspect import command
from paramtree._inspect.command import main
from tests.helpers import ROOT, both_forms, python, raises, random_tree
from tests.inspect.pages import alerts, in_view, rows

NAN, INF = np.nan, np.inf
BEFORE = {
    "a_count": np.int32(1),
    "a_key": jax.random.key(0),
    "big_step": np.float32([100, 100]),
    "from_zero": np.float32([0, 0]),
    "gone": np.float32(1),
    "small_step": np.float32([3, 4]),
    "z_nan": np.float32([1, 1, 1]),
}
AFTER = {
    "a_count": np.int32(1000),
    "a_key": jax.random.key(1),
    "big_step": np.float32([110, 110]),
    "from_zero": np.float32([0, 0.001]),
    "small_step": np.float32([3, 6]),
    "z_nan": np.float32([NAN, -INF, 1]),
}


def test_nan_comes_first_then_structure_then_floats_by_relative_change_then_the_rest():
    found = pt.diff(BEFORE, AFTER)
    assert str(found).splitlines() == [
        "1 removed, 6 moved (1 to NaN or infinity)",
        "  z_nan       gained 1 NaN, 1 inf, first at [0]",
        "  gone        removed",
        "  from_zero   moved by up to 0.001  from zero",
        "  small_step  moved by up to 2      relative 0.4  ##########",
        "  big_step    moved by up to 10     relative 0.1  ##",
        "  a_count     moved by up to 999",
        "  a_key       moved to another key",
    ]
    order = [line.split()[0] for line in str(found).splitlines()[2:]]
    assert in_view(found) == ["z_nan 1 NaN, 1 inf, first at [0]", *order]
    assert alerts(found) == ["1 leaf gained NaN or infinity: z_nan"]
    bars = [bar.get("style") for row in rows(found) for bar in row.element.iter("i")]
    assert bars == ["width:16.00ch", "width:4.00ch"]
    assert str(pickle.loads(pickle.dumps(found))) == str(found)
    assert "z_nan       moved from NaN or infinity" in str(pt.diff(AFTER, BEFORE))
    assert not alerts(pt.diff(AFTER, BEFORE))


def test_relative_is_the_norm_of_the_change_over_the_norm_before():
    a, b = np.random.default_rng(0).normal(size=(2, 600_000))
    pairs = {
        "long": (a, b, np.linalg.norm(b - a) / np.linalg.norm(a)),
        "huge": ([3e200, 4e200], [3e200, 5e200], 0.2),
        "tiny": ([3e-200, 4e-200], [3e-200, 5e-200], 0.2),
        "masked": ([-INF, NAN, 2], [-INF, NAN, 3], 0.5),
        "complex": ([3 + 4j], [3 + 5j], 0.2),
        "count": ([2**60], [2**60 + 1], 2.0**-60),
        "zero": ([0.0], [1e-30], INF),
        "nan": ([1.0], [NAN], NAN),
    }
    found = pt.diff(*({name: np.array(row[i]) for name, row in pairs.items()} for i in (0, 1)))
    expected = {name: row[2] for name, row in pairs.items()}
    assert found.relative == pytest.approx(expected, rel=1e-9, abs=0, nan_ok=True)


def test_tolerances_are_numpys_with_a_as_the_reference():
    values = np.array([0, 1, 1.05, 1.2, -1, 10, 11.1, INF, -INF, NAN])
    a, b = (dict(enumerate(side.ravel())) for side in np.meshgrid(values, values))
    for rtol, atol in ((0, 0), (0.1, 0), (0, 0.1), (0.1, 0.11), (9, 9)):
        far = {str(i) for i in a if not np.isclose(b[i], a[i], rtol, atol, equal_nan=True)}
        assert set(pt.diff(a, b, rtol=rtol, atol=atol).moved) == far
    assert pt.diff({"n": np.int32(1)}, {"n": np.int32(2)}, atol=5).moved == {"n": 1}
    for bad in (-1, NAN, "0.1", np.ones(2)):
        with raises(ValueError, "rtol is a finite number"):
            pt.diff(a, b, rtol=bad)


@both_forms
def test_where_selects_among_the_paths_of_both_trees(form):
    a, b = form(random_tree(0).freeze("fc1")), form(pt.merge(random_tree(1), {"new/w": 0.0}))
    found = pt.diff(a, b, where=pt.tagged("trainable") & "*/w")
    assert (found.added, list(found.moved)) == (("new/w",), ["head/w"])
    assert str(pt.diff(a, b, where="new")) == "1 added\n  new/w  added"
    with raises(ValueError, "did you mean 'head'"):
        pt.diff(a, b, where="haed")
    with raises(ValueError, "no leaf is selected"):
        pt.diff(a, b, where=pt.tagged("state"))


@pytest.mark.slow
def test_no_kind_of_change_crowds_another_out_and_the_page_stays_small():
    def side(own, n, x, bad):
        kinds = {own: np.ones(1), "n": np.int32(n), "x": np.float32(x), "bad": np.float32(bad)}
        return {f"{'<' * 200}/{kind}{i}": v for kind, v in kinds.items() for i in range(2500)}

    found = pt.diff(side("old", 0, 1, 1) | {"w": 1.0}, side("new", 1, 2, NAN) | {"w": 9.0})
    lines = str(found).splitlines()
    assert len(lines) == 45
    assert [line.split(maxsplit=1)[1] for line in lines if line.startswith("  ...")] == [
        "and 2,488 more with NaN or infinity",
        "and 4,988 more in the structure",
        "and 2,489 more floats",
        "and 2,496 more integers and keys",
    ]
    assert "w" in in_view(found)
    assert len(in_view(found)) == 44
    assert len(found._repr_html_().encode()) < 1_000_000


def test_an_empty_diff_and_one_of_a_release_are_shown():
    assert "no differences" in pt.diff({}, {})._repr_html_()
    old = pickle.loads((ROOT / "tests/data/pickles1/diff.pickle").read_bytes())
    assert in_view(old) == ["n", "fc/b", "fc/w", "head/w"]
    assert "fc/w    moved by up to 6" in str(old)


@dataclasses.dataclass
class Progress:
    frames: int
    cursor: str


Phase = enum.IntEnum("Phase", ["WARMUP", "FINETUNE"])


def test_python_values_are_compared_exactly_in_trees_and_in_files(tmp_path, capsys):
    a = {"time": 1767000000.0, "run": Progress(2**40, "a"), "phase": Phase.WARMUP, "same": b"x"}
    b = {"time": 1767000060.0, "run": Progress(2**40 + 1, "\x1b"), "phase": Phase.FINETUNE}
    a, b = a | {"kind": "1"}, b | {"kind": 1, "same": b"x", "updates": 7}
    found = pt.diff(a, b)
    assert found.moved == {"time": 60, "run/frames": 1, "run/cursor": INF, "phase": INF}
    assert (found.added, list(found.retyped)) == (("updates",), ["kind"])
    assert "moved from WARMUP to FINETUNE" in str(found)
    assert "\x1b" not in str(found)
    assert not pt.diff(a, a)
    files = [str(tmp_path / f"{name}.safetensors") for name in "ab"]
    for file, tree in zip(files, (a, b), strict=True):
        pt.save(file, tree)
    assert main(["diff", *files]) == 1
    assert capsys.readouterr().out == f"{found}\n"
    assert main(["show", files[0]]) == 0
    assert "run/cursor  'a'" in capsys.readouterr().out


@pytest.mark.slow
def test_any_error_of_the_command_exits_with_2(tmp_path, monkeypatch, capsys):
    pt.save(file := str(tmp_path / "a.safetensors"), BEFORE)
    done = python("-m", "paramtree", "diff", file, file + "x", check=False)
    assert (done.returncode, "no such file" in done.stderr) == (2, True)
    monkeypatch.setattr(command, "compare", lambda *_: 1 / 0)
    assert main(["diff", file, file]) == 2
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_an_object_that_is_no_pytree_has_moved_unless_it_is_equal():
    def tree(n):
        rows = collections.deque([np.full(2, n)])
        return {"config": argparse.Namespace(lr=n), "seen": {n}, "rows": rows, "f": lambda: n}

    assert list(pt.diff(tree(1), tree(2)).moved) == ["config", "rows", "seen"]
    assert not pt.diff(tree(1), tree(1), where=["config", "seen"])
    assert not pt.diff(same := tree(1), same)
    assert pt.diff({}, tree(1)).added == ("config", "rows", "seen")
    assert pt.diff({"name": np.str_("a")}, {"name": np.str_("b")})


def test_the_command_takes_a_selection_and_tolerances(tmp_path, capsys):
    a, b = str(tmp_path / "a.safetensors"), str(tmp_path / "b.safetensors")
    pt.save(a, BEFORE)
    pt.save(b, AFTER)
    for flags, status, phrase in (
        ([], 1, str(pt.diff(BEFORE, AFTER))),
        (["--where", "*_step", "--where", "gone"], 1, "1 removed, 2 moved\n"),
        (["--where", "*_step", "--rtol", "0.2"], 1, "1 moved\n  small_step"),
        (["--where", "*_step", "--rtol", "0.2", "--atol", "2"], 0, "no differences"),
        (["--where", "big_stp"], 2, "did you mean 'big_step'"),
        (["--atol", "-1"], 2, "0 or more"),
    ):
        assert main(["diff", a, b, *flags]) == status
        assert phrase in capsys.readouterr()[status == 2]


@pytest.mark.parametrize("name", ["run.safetensors", "run"])
def test_the_command_shows_the_values_of_every_leaf(tmp_path, capsys, name):
    layers = {f"h/{i}/w": np.float32([i, i + 2, i + 1]) for i in range(70)}
    layers["h/50/w"][2] = NAN
    pt.save(file := str(tmp_path / name), layers | {"key": jax.random.key(0), "n": np.int8(7)})
    assert main(["show", file, "--values"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "w 1 NaN (3,) float32 trainable 3 12 B 51 +- 1 50 to 52" in lines
    assert lines[-4].endswith("70 +- 0.816 69 to 71")
    assert main(["show", file, "--values", "--depth", "1"]) == 0
    assert capsys.readouterr().out.splitlines()[1].split()[:3] == ["h/", "1", "NaN"]


@pytest.mark.slow
def test_the_command_holds_a_few_leaves_at_a_time(tmp_path):
    files = [str(tmp_path / f"{n}.safetensors") for n in range(2)]
    for n, file in enumerate(files):
        pt.save(file, {f"w{i}": np.full(2**16, n + i, np.float32) for i in range(200)})
    tracemalloc.start()
    try:
        assert (main(["diff", *files]), main(["show", files[0], "--values"])) == (1, 0)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 2**19 < peak < 200 * 2**18 / 5


def test_the_name_of_a_file_is_no_tree(tmp_path):
    pt.save(file := tmp_path / "a.safetensors", {"w": 1.0})
    for a, b in ((str(file), str(file)), (file, file), ({"w": 1.0}, str(file))):
        with raises(TypeError, "a.safetensors", "pt.diff(pt.load(a), pt.load(b))"):
            pt.diff(a, b)
