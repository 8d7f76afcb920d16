import json
import sys
from fnmatch import fnmatchcase

import jax.numpy as jnp
import pytest

from benchmarks import measure, report
from benchmarks.__main__ import main
from benchmarks.sweep import table
from tests.helpers import ROOT


def test_the_quick_mode_runs_every_kind_of_case(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "equinox", None)
    file, picture = tmp_path / "run.json", tmp_path / "chart.png"
    main(
        [
            "--quick",
            "--filter",
            "^(?!sweep/).*(many|polyak/deep|train|init|load|export|microbatches)",
            "--json",
            str(file),
            "--chart",
            str(picture),
        ]
    )
    run, printed = json.loads(file.read_text()), capsys.readouterr().out
    kinds = {case["name"].split("/")[0] for case in run["cases"]}
    assert kinds >= {
        "polyak",
        "adam",
        "stochastic",
        "train",
        "ravel",
        "init",
        "call",
        "load",
        "export",
    }
    assert "Equinox is skipped" in printed
    assert picture.read_bytes().startswith(b"\x89PNG")
    main(["--report", str(file)])
    assert capsys.readouterr().out == printed


def test_every_library_takes_the_same_steps_with_the_agent(tmp_path):
    file = tmp_path / "run.json"
    main(["--quick", "--filter", "agent/small/scan", "--json", str(file)])
    (case,) = json.loads(file.read_text())["cases"]
    assert [len(row["rounds"]) for row in case["rows"].values()] == [1] * 7


def test_adams_options_are_timed_beside_plain_adam(tmp_path):
    main(["--quick", "--filter", "options/sac", "--json", str(file := tmp_path / "run.json")])
    (case,) = json.loads(file.read_text())["cases"]
    assert list(case["rows"]) == ["plain", "tunable", "resettable"]


def test_clipping_and_skipping_are_timed_beside_optax(tmp_path):
    main(
        [
            "--quick",
            "--filter",
            "(clipped|skipping)/sac",
            "--json",
            str(file := tmp_path / "run.json"),
        ]
    )
    rows = [list(case["rows"]) for case in json.loads(file.read_text())["cases"]]
    assert rows == [["optax", "Params", "Packed"]] * 2


def test_arithmetic_is_timed_beside_optax(tmp_path):
    file = tmp_path / "run.json"
    main(["--quick", "--filter", "(combine|dot|norm)/sac", "--json", str(file)])
    rows = [list(case["rows"]) for case in json.loads(file.read_text())["cases"]]
    assert rows == [["optax.tree", "Params", "Packed"]] * 3


def test_populations_are_timed_beside_tree_map(tmp_path):
    main(["--quick", "--filter", "/narrow", "--json", str(file := tmp_path / "run.json")])
    rows = [list(case["rows"]) for case in json.loads(file.read_text())["cases"]]
    assert rows == [["tree.map", "Params", "Packed"]] * 5


def test_low_rank_changes_are_timed_beside_evosax_and_quax(tmp_path):
    file = tmp_path / "run.json"
    main(["--quick", "--filter", "^(evolution|lora)/small", "--json", str(file)])
    cases = json.loads(file.read_text())["cases"]
    assert [[name for name, row in case["rows"].items() if row["rounds"]] for case in cases] == [
        ["evosax", "lowrank", "no noise"],
        ["merging", "lowrank", "quax", "by hand"],
    ]


def test_a_sparse_step_is_timed_beside_optax(tmp_path):
    main(["--quick", "--filter", "table/small", "--json", str(file := tmp_path / "run.json")])
    (case,) = json.loads(file.read_text())["cases"]
    assert [name for name, row in case["rows"].items() if "rounds" in row] == ["optax", "sparse="]


def test_checkpoints_are_timed_beside_a_blocking_save_and_orbax(tmp_path):
    file = tmp_path / "run.json"
    main(["--quick", "--filter", "save/sac|checksum", "--json", str(file)])
    saving, loading = json.loads(file.read_text())["cases"]
    assert [name for name, row in saving["rows"].items() if row["rounds"]] == [
        "pt.save",
        "Checkpoints",
        "sharded",
        "CheckpointManager",
    ]
    assert list(loading["rows"]) == ["safetensors", "pt.load", "unchecked"]


def test_each_call_of_the_sweep_agrees_with_its_peer_and_is_reported(tmp_path, capsys):
    main(["--quick", "--filter", "sweep/", "--json", str(tmp_path / "run.json")])
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
    reported = [[cell.strip() for cell in line.split("|")[1:3]] for line in lines[2:]]
    rows = (*table.CALLS, *table.GROWTH)
    assert sorted(reported) == sorted([row.name, form] for row in rows for form in row.forms)


def test_each_public_function_is_in_the_sweep_or_exempt():
    lines = (ROOT / "tests" / "public_api.txt").read_text().splitlines()
    functions = {line.removeprefix("pt.").partition("(")[0] for line in lines if "(" in line}
    swept = {row.name for row in table.CALLS}
    globs = " ".join(table.EXEMPT.values()).split()
    exempt = {glob: {name for name in functions if fnmatchcase(name, glob)} for glob in globs}
    assert functions - swept == set().union(*exempt.values())
    assert all(exempt.values())


def test_the_sweep_lists_the_call_that_misses_its_aims_most_first():
    def case(name, peer, ours, first):
        rows = {"peer": {"rounds": [peer], "first": 3}, "dict": {"rounds": [ours], "first": first}}
        return {"name": f"sweep/{name}", "rows": rows}

    text = report.sweep(
        [
            *(case("good/small", 2, 1, 1), case("good/large", 20, 10, 10)),
            *(case("slow/small", 1, 4, 1), case("slow/large", 10, 8, 1)),
            *(case("steep/small", 1, 1, 1), case("steep/large", 10, 10, 100)),
            case("one size/small", 1, 1, 1),
        ]
    )
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()[2:-2]]
    assert rows == [
        ["steep", "dict", "1", "1", "0.03", "10", "100 !", "10 s"],
        ["slow", "dict", "0.25 !", "1.2", "3", "2", "1", "8 s"],
        ["good", "dict", "2", "2", "0.3", "10", "10", "10 s"],
    ]


def test_a_contender_with_another_result_is_not_timed():
    def adding(n):
        return lambda: measure.Contender(lambda x: x + n, jnp.zeros(2))

    with pytest.raises(AssertionError, match="wrong"):
        measure.run(measure.Case("add", {"peer": adding(1), "wrong": adding(2)}), quick=True)


def test_a_ratio_is_the_median_of_those_of_the_rounds():
    rows = {"peer": {"rounds": [2, 4, 90]}, "ours": {"rounds": [1, 2, 3]}}
    assert report.ratio({"rows": rows}, "ours") == 2
    rows["ours"]["rounds"] = [2, 1, 3]
    assert report.ratio({"rows": rows}, "ours") == 4  # The ratio of the medians is 2.
