"""Several savers and readers of one path."""

import os
import random
import select
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors

import paramtree as pt
from paramtree._storage.formats import orbax_read
from tests.helpers import ROOT, in_two_processes, notices

FILES = ("tree.safetensors", "tree")


def version(n):
    """Trees that differ in their paths too, so that a mix of two is no third."""
    return {"n": n, "a": np.full(5000, n), f"b{n % 3}": np.full((n % 7 + 1, 9), n)}


def read_whole(file):
    found = pt.load(file)
    n = int(found["n"])
    assert found == pt.Params(version(n))
    return n


# It waits for a line with its first number, so that a successor can import while it is not needed.
SAVER = """
import sys, orbax.checkpoint, paramtree as pt
from tests.storage.test_concurrency import version
n = int(input())
while True:
    for file in sys.argv[1:]:
        pt.save(file, version(n))
    print(n, flush=True)
    n += 1
"""


def test_savers_readers_and_kills_lose_nothing(tmp_path):
    rng, files = random.Random(0), [tmp_path / name for name in FILES]
    for file in files:
        pt.save(file, version(0))
    (files[1] / "notes.txt").write_text("mine")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": ROOT}
    savers = [subprocess.Popen([sys.executable, "-c", SAVER, *files], **pipes) for _ in range(4)]
    seen = set()
    try:
        for i, saver in enumerate(savers):
            for starter in savers[:2] if i == 0 else savers[i + 1 : i + 2]:
                print(1000 * (savers.index(starter) + 1), file=starter.stdin, flush=True)
            while not select.select([saver.stdout], [], [], 0)[0]:
                seen.update(map(read_whole, files))
            seen.update(read_whole(rng.choice(files)) for _ in range(rng.randrange(5, 25)))
            assert saver.poll() is None
            saver.kill()
            seen.update(map(read_whole, files))
    finally:
        for saver in savers:
            saver.kill()
            saver.communicate()
    assert len({n // 1000 for n in seen}) > 2
    for file in files:
        pt.save(file, version(1))
        assert read_whole(file) == 1
    assert sorted(os.listdir(tmp_path)) == sorted(FILES)
    assert (files[1] / "notes.txt").read_text() == "mine"


def test_threads_take_turns(file):
    def work(first):
        for n in range(first, first + 5):
            pt.save(file, version(n))
            read_whole(file)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, (100, 200, 300)))
    assert read_whole(file) in (104, 204, 304)
    assert os.listdir(file.parent) == [file.name]


def test_a_reader_that_every_save_overtakes_makes_the_saver_wait(tmp_path, monkeypatch, caplog):
    run, restore, saves = tmp_path / "run", orbax_read._restore, []
    pt.save(run, {"w": 0.0, "extra": 0.0})

    def overtaken(*args):
        is_locked = (tmp_path / ".run.saving-0").exists()
        saves.append(pool.submit(pt.save, run, {"w": len(saves) + 1.0, "extra": 0.0}))
        if not is_locked:
            saves[-1].result()
        return restore(*args)

    with ThreadPoolExecutor(1) as pool, monkeypatch.context() as patch:
        patch.setattr(orbax_read, "_restore", overtaken)
        assert pt.load(run, like={"w": -1.0}, strict=False) == {"w": 3}
    assert pt.load(run)["w"] == 4
    assert len(notices(caplog)) == 1


def test_a_signal_handler_can_save_in_the_middle_of_a_save(tmp_path, monkeypatch):
    file, write = tmp_path / "run.safetensors", safetensors.serialize_file

    def preempted(*args):
        monkeypatch.setattr(safetensors, "serialize_file", write)
        pt.save(file, version(2))
        sys.exit()

    monkeypatch.setattr(safetensors, "serialize_file", preempted)
    with pytest.raises(SystemExit):
        pt.save(file, version(1))
    assert (read_whole(file), os.listdir(tmp_path)) == (2, [file.name])


JOB = """
from tests.helpers import raises
folder = sys.argv[3]
rows = pt.sharding.Placement(jax.devices()).batch(np.full(2, rank))
for name in ("a[1]/run", "run.safetensors"):
    file = f"{folder}/{name}"
    pt.save(file, {"rows": rows, "n": 1})
    with raises(ValueError, "key", "buffer", "process 1") as caught:
        own = {"key": jax.random.key(rank), "buffer": np.full(3, rank), "same": np.ones(2)}
        pt.save(file, {"rows": rows} | own)
    assert "same" not in str(caught.value)
    with raises(ValueError, "different paths"):
        pt.save(file, {"rows": rows, f"n{rank}": 1})
    assert pt.load(file) == pt.Params({"rows": np.array([0, 0, 1, 1]), "n": 1})
with raises(OSError, "no checkpoint"):
    pt.save(folder, {"rows": rows})
pt.save(f"{folder}/own-{rank}.safetensors", own)
assert pt.load(f"{folder}/own-{rank}.safetensors")["buffer"][0] == rank
"""


def test_processes_that_save_together_must_hold_the_same_tree(tmp_path):
    (tmp_path / "out").mkdir()
    in_two_processes(JOB, tmp_path / "out")
    assert not [name for name in os.listdir(tmp_path / "out") if name.startswith(".")]
