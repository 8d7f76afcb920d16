import argparse
import multiprocessing
import re
import shutil
import sys
import threading

import jax.numpy as jnp
import numpy as np
import pytest
import wide_and_deep

import paramtree as pt
from tests.helpers import assert_close, python

ROWS = 60_000
# In bytes: the two tables, and the three dense layers.
SPLIT, REPLICATED = 4 * ROWS * (1 + 24), 4 * (97 * 64 + 65 * 32 + 33)


def run(devices, processes, *more):
    flags = *more, "--rows", ROWS, "--steps", 60, "--devices", devices, "--processes", processes
    out = python("examples/wide_and_deep.py", *flags).stdout
    return out, float(re.fullmatch(r"AUC: (\S+)", out.splitlines()[-1])[1])


@pytest.fixture(scope="module")
def on_one_device():
    return run(1, 1)


def test_a_short_run_finds_some_of_the_planted_signal(on_one_device):
    out, auc = on_one_device
    assert 0.57 < auc < float(re.search(r"planted model: (\S+)", out)[1])


def test_the_dense_run_learns_as_much_and_both_print_their_time(on_one_device):
    out, auc = run(1, 1, "--dense")
    assert auc == pytest.approx(on_one_device[1], abs=0.02)
    assert re.search(r"^a dense step: \S+ ms$", out, re.M)
    assert re.search(r"^a sparse step: \S+ ms$", on_one_device[0], re.M)


def test_the_model_hashes_as_the_data_does_and_spreads_its_rows():
    values, _ = wide_and_deep.Clicks(np.random.default_rng(0), ROWS).sample(1000)
    rows = wide_and_deep.wide_rows(values, ROWS)
    np.testing.assert_array_equal(wide_and_deep.wide_rows(jnp.asarray(values), ROWS), rows)
    quarters = np.bincount(np.unique(rows) // (ROWS // 4))
    assert quarters.min() > 0.8 * quarters.max()


@pytest.mark.parametrize(("devices", "processes"), [(3, 1), (4, 2)])
def test_splitting_the_tables_shares_their_bytes_and_keeps_the_result(
    on_one_device, devices, processes
):
    out, auc = run(devices, processes)
    assert auc == pytest.approx(on_one_device[1], abs=2e-3)
    assert [line for line in out.splitlines() if "(process" in line] == [
        f"cpu {i} (process {i * processes // devices}): {SPLIT // devices + REPLICATED:,} bytes; "
        f"wide/w ({ROWS // devices}, 1), deep/w ({ROWS}, {24 // devices}), mlp/fc1/w (96, 64)"
        for i in range(devices)
    ]


def test_three_devices_resume_what_two_processes_saved(tmp_path):
    flags = "examples/wide_and_deep.py", "--steps", 6, "--save-every", 3, "--checkpoints", tmp_path
    flags += "--rows", ROWS
    python(*flags, "--devices", 2, "--processes", 2)
    undisturbed, last = pt.load(tmp_path), pt.Checkpoints(tmp_path).path(6)
    assert sorted(x.name for x in last.glob("ocdbt.*")) == ["ocdbt.process_0", "ocdbt.process_1"]
    shutil.rmtree(last)
    assert "resumed at step 3" in python(*flags, "--devices", 3).stdout
    assert_close(pt.load(last), undisturbed, 1e-4)


def test_the_auc_counts_ordered_pairs_and_half_of_the_ties():
    clicked, scores = np.array([True, False, True, False, False]), np.array([3.0, 1, 2, 2, 4])
    assert wide_and_deep.auc(clicked, scores) == pytest.approx((2 + 1.5) / 6)


def fail_or_wait(args, platform, address, rank):
    if rank == 1:
        sys.exit(3)
    threading.Event().wait(120)


def test_a_worker_that_fails_ends_the_others(monkeypatch):
    monkeypatch.setattr(wide_and_deep, "work", fail_or_wait)
    with pytest.raises(SystemExit, match="worker 1 failed with exit code 3"):
        wide_and_deep.launch(argparse.Namespace(processes=2), "cpu")
    assert not multiprocessing.active_children()


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [("--devices 5", "must divide the 24 columns"), ("--devices 3 --processes 2", "a multiple of")],
)
def test_counts_that_do_not_divide_are_refused(capsys, flags, phrase):
    with pytest.raises(SystemExit):
        wide_and_deep.main(flags.split())
    assert phrase in capsys.readouterr().err
