"""Machines that lack descriptors, memory, `flock` or `chmod`. None of that is damage."""

import errno
import json
import os
import stat

import numpy as np
import pytest
from safetensors.numpy import save_file

import paramtree as pt
from tests.helpers import notices, python, raises
from tests.storage.test_checkpoints import saved

DESCRIPTORS = """
import os, resource, sys, paramtree as pt
from contextlib import ExitStack, suppress
*runs, model = sys.argv[1:]
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
assert [x.item() for x in pt.load(model).values()] == list(range(300))
for checkpoints in map(pt.Checkpoints, runs):
    checkpoints.load()
    outcomes = []
    while 2 not in outcomes:
        with ExitStack() as stack:
            held = []
            with suppress(OSError):
                while True:
                    held.append(stack.enter_context(open(os.devnull)))
            for file in held[: len(outcomes)]:
                file.close()
            try:
                outcomes.append(checkpoints.load()[0])
            except pt.FileAccessError:
                outcomes.append(None)
    assert set(outcomes) == {None, 2}, outcomes
"""


@pytest.mark.slow
def test_few_descriptors_pass_over_no_step_and_do_for_300_shards(tmp_path):
    runs = [tmp_path / "files", tmp_path / "sharded"]
    for sharded, run in enumerate(runs):
        saved(run, [1, 2], sharded=sharded)
    files = {f"h.{i:03}.w": f"model-{i + 1:05d}-of-00300.safetensors" for i in range(300)}
    for i, (tensor, name) in enumerate(files.items()):
        save_file({tensor: np.float32([i])}, tmp_path / name)
    (index := tmp_path / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": files})
    )
    assert "passed over" not in python("-c", DESCRIPTORS, *runs, index).stderr


def test_a_lack_of_memory_passes_over_no_step(tmp_path, monkeypatch, caplog):
    checkpoints = saved(tmp_path, [1, 2])
    monkeypatch.setattr(
        "paramtree._storage.formats.safetensors._aligned", lambda _: np.empty(2**60, np.uint8)
    )
    with raises(pt.FileAccessError, "step-00000002", "MemoryError"):
        checkpoints.load()
    assert not notices(caplog)


NO_FLOCK = """
import errno, fcntl, os, re, socket, sys, paramtree as pt
from paramtree._storage import atomic
from tests.helpers import raises
from tests.storage.test_checkpoints import saved
def flock(*args):
    raise OSError(errno.ENOSYS, "Function not implemented")
folder, node = sys.argv[1:]
fcntl.flock, socket.gethostname, atomic._NOTE_SECONDS = flock, lambda: node, 0.1
if node == "killed":
    saved(folder, [1])
    os.fsync = lambda _: os._exit(9)
    saved(folder, [2])
with raises(pt.FileAccessError, "no flock", "remove that file") as caught:
    saved(folder, [3])
os.remove(re.search("'(.*lock)'", str(caught.value))[1])
assert saved(folder, [3]).steps == [1, 3]
"""


@pytest.mark.slow
def test_without_flock_the_lock_of_another_node_raises_with_a_remedy_that_works(tmp_path):
    assert python("-c", NO_FLOCK, tmp_path, "killed", check=False).returncode == 9
    python("-c", NO_FLOCK, tmp_path, "other")


def test_a_refused_chmod_fails_a_save_only_if_that_would_let_others_in(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    pt.save(private := tmp_path / "private", {"n": 0})
    private.chmod(0o700)
    monkeypatch.setattr(os, "chmod", refuse)
    for path in (tmp_path / "a.safetensors", tmp_path / "a"):
        for n in (1, 2):
            pt.save(path, {"n": n})
        assert pt.load(path)["n"] == 2
    if stat.S_IMODE((tmp_path / "a").stat().st_mode) == 0o700:
        pytest.skip("this umask makes everything private")
    with raises(OSError, "not permitted", "unchanged"):
        pt.save(private, {"n": 1})
    assert pt.load(private)["n"] == 0
