import json
import sys

import jax.numpy as jnp
import pytest

from benchmarks import measure, report
from benchmarks.__main__ import main


def test_the_quick_mode_runs_every_kind_of_case(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "equinox", None)
    file, picture = tmp_path / "run.json", tmp_path / "chart.png"
    main(
        [
            "--quick",
            "--filter",
            "many|polyak/deep|train|init|load|export|microbatches",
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
