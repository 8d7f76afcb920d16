import os
import signal
import subprocess
import sys
import time

import pytest

import paramtree as pt
from tests.helpers import python, raises, random_tree

names = pytest.mark.parametrize("name", ["tree.safetensors", "tree"])
SAVE = """
import sys, numpy as np, paramtree as pt
tree = {f"w{i}": np.random.default_rng(i).random(2**22, np.float32) for i in range(16)}
"""


def bytes_below(folder):
    total = 0
    for parent, _, files in os.walk(folder):
        for file in files:
            try:
                total += os.stat(os.path.join(parent, file)).st_size
            except FileNotFoundError:
                continue
    return total


@names
def test_a_killed_save_leaves_the_previous_checkpoint_whole(tmp_path, name):
    pt.save(tmp_path / name, random_tree())
    before = bytes_below(tmp_path)
    with subprocess.Popen(
        [sys.executable, "-c", SAVE + "pt.save(sys.argv[1], tree)", tmp_path / name]
    ) as saver:
        deadline = time.monotonic() + 120
        while (
            saver.poll() is None
            and time.monotonic() < deadline
            and bytes_below(tmp_path) < before + 2**20
        ):
            time.sleep(0.001)
        saver.kill()
    assert saver.returncode == -signal.SIGKILL
    assert len(os.listdir(tmp_path)) == 2
    assert pt.load(tmp_path / name) == random_tree()
    pt.save(tmp_path / name, random_tree(1))
    assert os.listdir(tmp_path) == [name]
    assert pt.load(tmp_path / name) == random_tree(1)


def test_a_kill_between_the_two_renames_leaves_the_previous_directory(tmp_path):
    pt.save(tmp_path / "tree", random_tree())
    script = """
import os, sys, paramtree as pt
rename = os.rename
def rename_and_die(old, new, **kw):
    rename(old, new, **kw)
    if str(old) == sys.argv[1]:
        os.kill(os.getpid(), 9)
os.rename = rename_and_die
pt.save(sys.argv[1], {"w": 1.0})
"""
    assert python("-c", script, tmp_path / "tree", check=False).returncode == -signal.SIGKILL
    assert pt.load(tmp_path / "tree") == random_tree()
    pt.save(tmp_path / "tree", random_tree(1))
    assert os.listdir(tmp_path) == ["tree"]


@names
def test_a_write_that_runs_out_of_room_leaves_the_previous_checkpoint_whole(tmp_path, name):
    pt.save(tmp_path / name, random_tree())
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))\n"
    done = python("-c", SAVE + limit + "pt.save(sys.argv[1], tree)", tmp_path / name, check=False)
    assert f"FileAccessError: Cannot save '{tmp_path / name}'" in done.stderr
    assert pt.load(tmp_path / name) == random_tree()
    pt.save(tmp_path / name, random_tree(1))
    assert os.listdir(tmp_path) == [name]


def test_something_else_is_never_replaced_by_a_directory(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "folder.safetensors").mkdir()
    for target in (tmp_path, tmp_path / "notes.txt", tmp_path / "folder.safetensors"):
        with raises(OSError, target.name):
            pt.save(target, random_tree())
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_file_gets_the_usual_permissions(tmp_path):
    (tmp_path / "plain").touch()
    pt.save(tmp_path / "t.safetensors", random_tree())
    assert (tmp_path / "t.safetensors").stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_other_files_in_a_checkpoint_directory_outlive_a_save(tmp_path):
    run = tmp_path / "run"
    pt.save(run, random_tree(0))
    own = set(os.listdir(run))
    (run / "notes.txt").write_text("kept")
    pt.save(run / "best", random_tree(1))
    pt.save(run, random_tree(2))
    assert (pt.load(run), pt.load(run / "best")) == (random_tree(2), random_tree(1))
    assert (run / "notes.txt").read_text() == "kept"
    assert set(os.listdir(run)) == own | {"notes.txt", "best"}


@pytest.mark.parametrize(
    ("name", "phrase"),
    [("file:///w.safetensors", "URL"), ("w.npz", ".safetensors"), ("w.safetensor", "directory")],
)
def test_a_name_that_would_mislead_is_refused(name, phrase, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with raises(ValueError, name, phrase):
        pt.save(name, random_tree())
    assert not os.listdir(tmp_path)
