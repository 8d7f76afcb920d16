import os
import signal
import subprocess
import sys
import time

import orbax.checkpoint as ocp
import pytest
import safetensors

import paramtree as pt
from tests.helpers import python, raises, random_tree, without_roots_rights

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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
@names
def test_a_write_that_runs_out_of_room_leaves_the_previous_checkpoint_whole(tmp_path, name):
    pt.save(tmp_path / name, random_tree())
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))\n"
    # Orbax's threads write to stderr too, in the middle of a traceback's lines.
    save = "try: pt.save(sys.argv[1], tree)\nexcept pt.FileAccessError as error: print(error)"
    done = python("-c", SAVE + limit + save, tmp_path / name, check=False)
    assert f"Cannot save '{tmp_path / name}'" in done.stdout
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
    [
        ("s3:/bucket/w.safetensors", "URL"),
        ("w.npz", ".safetensors"),
        ("w.safetensor", "directory"),
        ("w.orbax-checkpoint-tmp", "unfinished"),
    ],
)
def test_a_name_that_would_mislead_is_refused(name, phrase, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with raises(ValueError, name, phrase):
        pt.save(name, random_tree())
    assert not os.listdir(tmp_path)


@names
@pytest.mark.parametrize(
    "folder",
    ["sweep[lr=0.1]", "a*b?**", "%41 #x|y{z}", "gs:", "ü\n", "x.__lock", "12:30"],
)
def test_odd_paths_work(tmp_path, name, folder):
    file = tmp_path / folder / f"{folder}{name}"
    for seed in range(2):
        pt.save(file, random_tree(seed))
    assert pt.load(file) == random_tree(1)
    assert os.listdir(file.parent) == [file.name]


@names
def test_a_name_that_is_too_long_is_refused(tmp_path, name):
    for call in (lambda file: pt.save(file, random_tree()), pt.load):
        with raises(OSError, "too long"):
            call(tmp_path / ("x" * 300 + name))
    assert not os.listdir(tmp_path)


@names
def test_what_does_not_open_replaces_nothing(tmp_path, name, monkeypatch):
    pt.save(tmp_path / name, random_tree())
    write, save = safetensors.serialize_file, ocp.PyTreeCheckpointer.save

    def cut_short(tensors, file, metadata):
        write(tensors, file, metadata)
        os.truncate(file, os.path.getsize(file) - 1)

    def unmerged(self, folder, **kw):
        save(self, folder, **kw)
        os.remove(folder / "manifest.ocdbt")

    monkeypatch.setattr(safetensors, "serialize_file", cut_short)
    monkeypatch.setattr(ocp.PyTreeCheckpointer, "save", unmerged)
    with raises(OSError, "Cannot save", "unchanged"):
        pt.save(tmp_path / name, random_tree(1))
    assert pt.load(tmp_path / name) == random_tree()
    assert os.listdir(tmp_path) == [name]


@names
def test_the_mode_is_kept(tmp_path, name):
    pt.save(tmp_path / name, random_tree())
    (tmp_path / name).chmod(0o710)
    pt.save(tmp_path / name, random_tree(1))
    assert (tmp_path / name).stat().st_mode & 0o777 == 0o710


def test_the_working_directory_is_never_removed(tmp_path, monkeypatch):
    pt.save(tmp_path / "run", random_tree())
    (tmp_path / "run" / "logs").mkdir()
    for inside in (".", "d"):
        monkeypatch.chdir(tmp_path / "run" / inside)
        with raises(OSError, "working directory", "unchanged"):
            pt.save(tmp_path / "run", random_tree(1))
    monkeypatch.chdir(tmp_path / "run" / "logs")
    pt.save("..", random_tree(2))
    assert pt.load("..") == random_tree(2)


@pytest.mark.slow
def test_read_only_folders(tmp_path):
    """In a process without root's right to ignore permissions."""
    script = """
import os, paramtree as pt
from tests.helpers import raises
os.chdir(FOLDER)
pt.save("run", {"w": 1.0}), pt.save("run/best", {"w": 2.0})
os.chmod("run/best", 0o555)
pt.save("run", {"w": 3.0})
assert (pt.load("run")["w"], pt.load("run/best")["w"]) == (3, 2)
assert os.stat("run/best").st_mode & 0o777 == 0o555 and os.listdir() == ["run"]
with raises(OSError, "read-only", "unchanged"):
    pt.save("run/best", {"w": 4.0})
assert pt.load("run/best")["w"] == 2
""".replace("FOLDER", repr(str(tmp_path)))
    python("-c", script, launcher=without_roots_rights())


@pytest.mark.parametrize("failing", range(1, 5))
def test_an_error_says_truly_where_the_data_is(tmp_path, monkeypatch, failing):
    run, rename, calls = tmp_path / "run", os.rename, []
    pt.save(run, random_tree(0))
    (run / "notes.txt").write_text("mine")

    def unreliable(old, new, **kw):
        if "orbax" not in str(old):
            calls.append(old)
            if len(calls) == failing:
                raise PermissionError("not now")
        rename(old, new, **kw)

    with monkeypatch.context() as patch, raises(OSError, "not now") as caught:
        patch.setattr(os, "rename", unreliable)
        pt.save(run, random_tree(1))
    unchanged = "unchanged" in str(caught.value)
    assert unchanged != ("the new checkpoint is in place" in str(caught.value))
    assert pt.load(run) == random_tree(0 if unchanged else 1)
    if not (run / "notes.txt").exists():
        (run / "notes.txt").write_text("newer")
    pt.save(run, random_tree(2))
    assert "mine" in {file.read_text() for file in run.glob("notes.txt*")}
    assert os.listdir(tmp_path) == ["run"]


def test_a_users_file_is_not_taken_for_orbaxs_nor_our_checkpoint_for_a_foreign_one(tmp_path):
    pt.save(tmp_path / "run", random_tree())
    (tmp_path / "run" / "checkpoint").write_text("step 3")
    assert pt.load(tmp_path / "run") == random_tree()
    (tmp_path / "run" / "_CHECKPOINT_METADATA").unlink()
    with raises(ValueError, "incomplete", "_CHECKPOINT_METADATA"):
        pt.load(tmp_path / "run")
