"""`Checkpoints` under kills, damage, full disks and followers."""

import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import fsspec
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors

import paramtree as pt
from paramtree._storage import manifest, new_step
from paramtree._storage.formats import detect, orbax_read
from tests.helpers import (
    MESHES,
    ROOT,
    assert_same,
    named,
    notices,
    python,
    raises,
    without_roots_rights,
)
from tests.storage.test_checkpoints import (
    both_formats,
    disk_and_bucket,
    each_store,
    held_back,
    names,
    saved,
)
from tests.storage.test_concurrency import version

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": ROOT}
LEARNER = """
import sys, jax, jax.numpy as jnp, numpy as np, paramtree as pt
sharded = sys.argv[1] == "True"
opt = pt.Optimizer(pt.optim.adam(0.01))

@jax.jit(donate_argnums=0)
def train(carry, x):
    state, key = carry
    key, noise = jax.random.split(key)
    grads = pt.map(lambda w: w * x.sum() + jax.random.normal(noise), state.params)
    return opt.step(state, grads), key

def learn(folder, steps, mood):
    params = pt.pack({"w": jnp.ones((128, 128)), "b": jnp.ones(128)})
    run = {"carry": (opt.init(params), jax.random.key(0)), "replay": np.zeros(8), "cursor": ""}
    rng, start = np.random.default_rng(0), 0
    with pt.Checkpoints(folder, keep=2, keep_every=10, sharded=sharded) as checkpoints:
        while checkpoints.steps:
            start, run = checkpoints.load(like=run)
            rng.bit_generator.state = pt.metadata(checkpoints.path(start))["rng"]
            if not np.isnan(run["replay"]).any():
                break
            checkpoints.remove(start)
        for t in range(start + 1, steps + 1):
            run["replay"][t % 8] += np.nan if mood == "diverging" else rng.random()
            run["carry"] = train(run["carry"], run["replay"].copy())
            run["cursor"] += str(t)
            checkpoints.save(t, run, metadata={"rng": rng.bit_generator.state})
            print(start, flush=True)

for line in sys.stdin:
    folder, steps, mood = line.rsplit(maxsplit=2)
    learn(folder, int(steps), mood)
"""


@both_formats
def test_a_learner_that_is_killed_diverges_and_goes_back_ends_where_an_undisturbed_one_does(
    tmp_path, sharded
):
    rng, folder, moods = random.Random(0), tmp_path / "killed", ["fine", "diverging", "fine"]
    folder.mkdir()
    (folder / "notes.txt").write_text("mine")
    command = [sys.executable, "-c", LEARNER, str(sharded)]
    learners, good = [subprocess.Popen(command, **PIPES) for _ in range(len(moods) + 1)], 0
    try:
        for learner, mood in zip(learners, moods, strict=False):
            print(folder, 10**6, mood, file=learner.stdin, flush=True)
            for _ in range(rng.randint(4, 5)):
                began = time.monotonic()
                assert int(learner.stdout.readline()) == good
            time.sleep(rng.random() * (time.monotonic() - began))  # Somewhere in one save.
            learner.kill()
            assert learner.wait() == -signal.SIGKILL
            newest = pt.Checkpoints(folder).steps[-1]
            assert newest > good + 2
            assert np.isnan(pt.load(folder)["carry/0/params/w"]).all() == (mood == "diverging")
            good = good if mood == "diverging" else newest
        last = good + 2
        learners[-1].communicate(f"{folder} {last} fine\n{tmp_path / 'alone'} {last} fine\n")
        assert learners[-1].returncode == 0
    finally:
        for learner in learners:
            learner.kill()
            learner.wait()
    kept = sorted({*range(10, last, 10), last - 1, last})
    assert sorted(os.listdir(folder)) == ["notes.txt", *names(kept, sharded)]
    assert_same(pt.load(folder), pt.load(tmp_path / "alone"))
    assert pt.load(folder)["carry/0/step"] == last
    assert pt.load(folder, "", scope="cursor") == "".join(map(str, range(1, last + 1)))


@both_formats
def test_a_kill_before_any_rename_or_removal_loses_nothing(tmp_path, monkeypatch, sharded):
    """A copy of the directory at some moment is what a kill at that moment would leave."""
    run, moments, is_copying = tmp_path / "run", [], []
    checkpoints = saved(run, [1], keep=1, sharded=sharded)
    mine = checkpoints.path() / "mine.txt" if sharded else run / "mine.txt"
    mine.write_text("mine")

    def copying_first(real):
        def call(path, *args, **kw):
            if str(path).startswith(str(run)) and "orbax" not in str(path) and not is_copying:
                is_copying.append(True)
                moments.append(shutil.copytree(run, tmp_path / str(len(moments))))
                is_copying.clear()
            return real(path, *args, **kw)

        return call

    with monkeypatch.context() as patch, checkpoints:
        for name in ("rename", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, copying_first(getattr(os, name)))
        for step, n in ((1, 10), (2, 20)):
            checkpoints.save(step, {"n": n})
        checkpoints.wait()
    seen = []
    for folder in moments:
        step, tree = pt.Checkpoints(folder).load({"n": 0})
        seen.append((step, tree["n"]))
        assert saved(folder, [3], keep=1).steps == [3]
        left = {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}
        assert set(map(str, left)) == {*names([3], False), str(mine.relative_to(run))}
        assert not [name for name in os.listdir(folder) if name.startswith(".")]
    assert seen == sorted(seen)
    assert set(seen) == {(1, 1), (1, 10), (2, 20)}


@pytest.mark.parametrize("tree", [{"w": np.ones(2, np.float32)}, {}], ids=["one leaf", "empty"])
def test_every_flipped_bit_is_noticed_and_the_step_before_is_used(tmp_path, caplog, tree):
    with pt.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, {})
        checkpoints.save(2, tree, metadata={"n": 1})
    file = checkpoints.path()
    whole = file.read_bytes()
    with file.open("r+b", buffering=0) as stream:
        for bit in range(8 * len(whole)):
            at = bit // 8
            os.pwrite(stream.fileno(), bytes([whole[at] ^ 1 << bit % 8]), at)
            assert checkpoints.load()[0] == 1, (at, bit % 8, whole[at : at + 20])
            os.pwrite(stream.fileno(), whole[at : at + 1], at)
    assert len(notices(caplog)) == 8 * len(whole)
    assert all(text.startswith("Step 2 is passed over") for text in notices(caplog))
    assert checkpoints.load()[0] == 2


def damage(step):
    fs, path = fsspec.url_to_fs(str(step))
    fs.pipe_file(path if path.endswith(".safetensors") else f"{path}/manifest.ocdbt", b"torn")


@each_store
def test_damage_raises_where_no_other_step_will_do(folder, sharded):
    checkpoints = saved(folder, [1, 2], sharded=sharded)
    damage(checkpoints.path(2))
    assert checkpoints.load({"n": 0}) == (1, {"n": 1})
    with raises(ValueError, "step-00000002"):
        checkpoints.load(step=2)
    with raises(TimeoutError, "is at step 1"):
        checkpoints.load(min_step=2)
    damage(checkpoints.path(1))
    with raises(ValueError, "step-00000002"):
        checkpoints.load()


@disk_and_bucket
def test_a_follower_tries_a_damaged_step_again_once_it_is_saved_again(folder, caplog):
    damage(saved(folder, [2]).path())
    with ThreadPoolExecutor(1) as pool:
        found = pool.submit(pt.Checkpoints(folder).load, {"n": 0}, min_step=2, timeout=60)
        while not notices(caplog) and not found.done():
            time.sleep(0.01)
        saved(folder, [2])
        assert found.result() == (2, {"n": 2})
    assert len(notices(caplog)) == 1


@disk_and_bucket
def test_a_step_of_a_newer_format_is_no_damage(folder, monkeypatch):
    checkpoints = saved(folder, [1])
    with monkeypatch.context() as patch:
        patch.setattr(manifest, "FORMAT_VERSION", 2)
        saved(folder, [2])
    with raises(ValueError, "Upgrade paramtree"):
        checkpoints.load()


@both_formats
def test_a_step_that_vanishes_is_passed_over(tmp_path, monkeypatch, caplog, sharded):
    checkpoints, open_ = saved(tmp_path, [1, 2], sharded=sharded), detect._open

    def too_late(file, streams):
        if "00000002" in file.name:
            (shutil.rmtree if sharded else os.remove)(file)
        return open_(file, streams)

    monkeypatch.setattr(detect, "_open", too_late)
    assert checkpoints.load({"n": 0}) == (1, {"n": 1})
    (text,) = notices(caplog)
    assert text.startswith("Step 2 of")


@contextmanager
def room_for(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@both_formats
@pytest.mark.parametrize("next_call", ["save", "close", "load"])
def test_a_full_disk_raises_at_the_next_call_and_loses_nothing(tmp_path, sharded, next_call):
    checkpoints = saved(tmp_path, [1], keep=1, sharded=sharded)
    arguments = (3, {"n": 3}) if next_call == "save" else ()
    with checkpoints, room_for(2**21):
        checkpoints.save(2, {"w": np.random.default_rng(0).random(2**19)})
        with raises(OSError, "Cannot save", "step-00000002", "free space"):
            getattr(checkpoints, next_call)(*arguments)
    assert checkpoints.load({"n": 0}) == (1, {"n": 1})
    assert os.listdir(tmp_path) == names([1], sharded)
    checkpoints.save(3, {"n": 3})
    assert checkpoints.load({"n": 0}) == (3, {"n": 3})


def test_a_write_that_cannot_begin_raises_at_the_next_call(tmp_path):
    (tmp_path / "step-00000001").write_text("mine")
    with pt.Checkpoints(tmp_path, sharded=True) as checkpoints:
        checkpoints.save(1, {"n": 1})
        with raises(OSError, "Cannot save", "unchanged"):
            checkpoints.wait()
    assert (tmp_path / "step-00000001").read_text() == "mine"


def test_a_step_is_saved_over_a_damaged_one_and_over_the_users_files(tmp_path):
    checkpoints = saved(tmp_path, [1, 2], sharded=True)
    (checkpoints.path(2) / "_METADATA").unlink()
    assert checkpoints.load()[0] == 1
    (tmp_path / "step-00000003").mkdir()
    (tmp_path / "step-00000003" / "score.txt").write_text("mine")
    saved(tmp_path, [2, 3], sharded=True)
    assert [checkpoints.load({"n": 0}, step=n)[1]["n"] for n in (2, 3)] == [2, 3]
    assert (checkpoints.path(3) / "score.txt").read_text() == "mine"


@disk_and_bucket
def test_a_reading_thread_leaves_the_failure_to_the_learner(folder, monkeypatch):
    checkpoints = saved(folder, [1])
    monkeypatch.setattr(safetensors, "serialize_file", lambda *_: 1 / 0)
    with checkpoints, ThreadPoolExecutor(1) as pool:
        checkpoints.save(2, {"n": 2})
        assert pool.submit(checkpoints.load).result()[0] == 1
        with raises(OSError, "step-00000002"):
            checkpoints.close()


def test_a_forked_child_waits_for_no_write_of_its_parent(tmp_path, monkeypatch):
    checkpoints = saved(tmp_path, [1])
    with checkpoints, held_back(monkeypatch), monkeypatch.context() as patch:
        checkpoints.save(2, {"n": 2})
        write = checkpoints._write
        patch.setattr(write, "_process", -1)
        assert checkpoints.load()[0] == 1
    write.failure()


def test_a_step_that_may_not_be_read_or_removed_is_no_damage_and_stops_no_save(tmp_path):
    script = """
import os, sys, paramtree as pt
from tests.helpers import raises
from tests.storage.test_checkpoints import saved
checkpoints = saved(sys.argv[1], [1, 2], sharded=True)
for closed in (checkpoints.path(2) / "manifest.ocdbt", checkpoints.path(2)):
    closed.chmod(0)
    with raises(pt.FileAccessError, "step-00000002"):
        checkpoints.load()
    closed.chmod(0o555)
assert saved(sys.argv[1], [3, 4, 5], keep=1).steps == [2, 5]
"""
    done = python("-c", script, tmp_path, launcher=without_roots_rights())
    assert "step-00000002' cannot be removed: it is read-only" in done.stderr


@each_store
def test_a_sharding_that_does_not_fit_is_no_damage(folder, caplog, sharded):
    checkpoints = pt.Checkpoints(folder, sharded=sharded)
    checkpoints.save(1, {"w": np.ones(6, np.float32)})
    like = {"w": jax.ShapeDtypeStruct((6,), "f4", sharding=named(MESHES["auto8"](), "data"))}
    with raises(pt.PlacementError, "do not split evenly", "w  (6,)"):
        checkpoints.load(like)
    assert not notices(caplog)


@disk_and_bucket
def test_a_failed_write_does_not_hide_the_programs_own_error(folder, monkeypatch, caplog):
    monkeypatch.setattr(safetensors, "serialize_file", lambda *_: 1 / 0)

    def program():
        with pt.Checkpoints(folder) as checkpoints:
            checkpoints.save(1, {"n": 1})
            raise LookupError

    with pytest.raises(LookupError) as caught:
        program()
    assert "Cannot save" in notices(caplog)[0]
    assert "Cannot save" in caught.value.__notes__[0]


@both_formats
@pytest.mark.parametrize("ending", [None, SystemExit(), SystemExit(0), GeneratorExit()], ids=repr)
def test_a_block_that_seems_to_end_well_ends_with_its_failed_write(tmp_path, sharded, ending):
    def program():
        with room_for(2**21), pt.Checkpoints(tmp_path, sharded=sharded) as checkpoints:
            checkpoints.save(1, np.random.default_rng(0).random(2**19))
            if ending is not None:
                raise ending

    with raises(OSError, "Cannot save", "step-00000001"):
        program()


@pytest.mark.parametrize("code", [0, 3])
def test_a_block_whose_write_succeeds_exits_as_it_was_told(tmp_path, code):
    def program():
        with pt.Checkpoints(tmp_path) as checkpoints:
            checkpoints.save(1, 1.0)
            sys.exit(code)

    with pytest.raises(SystemExit, match=str(code)):
        program()
    assert os.listdir(tmp_path) == names([1], False)


@both_formats
def test_outside_a_block_a_save_returns_with_a_whole_step_or_raises(tmp_path, sharded):
    checkpoints = saved(tmp_path, [1], keep=1, sharded=sharded)
    with room_for(2**21), raises(OSError, "Cannot save", "step-00000002"):
        checkpoints.save(2, np.random.default_rng(0).random(2**19))
    assert os.listdir(tmp_path) == names([1], sharded)
    checkpoints.save(3, {"n": 3})
    assert os.listdir(tmp_path) == names([3], sharded)


@pytest.mark.parametrize(
    "error",
    [MemoryError(), jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")],
    ids=["host", "device"],
)
@pytest.mark.parametrize("where", ["snapshot", "write"])
def test_running_out_of_memory_in_a_save_is_named(tmp_path, monkeypatch, error, where):
    def fail(*_, **__):
        raise error

    def in_background():
        with checkpoints:
            checkpoints.save(2, 2.0)

    checkpoints = saved(tmp_path / "run", [1])
    name = {"snapshot": "paramtree._storage.transfer.Transfer", "write": "os.fsync"}[where]
    monkeypatch.setattr(name, fail)
    for save in (
        lambda: pt.save(tmp_path / "a.safetensors", 1.0),
        lambda: pt.save(tmp_path / "a.safetensors.index.json", 1.0),
        lambda: pt.save(tmp_path / "a", 1.0),
        lambda: checkpoints.save(2, 2.0),
        in_background,
    ):
        with raises(pt.FileAccessError, "not enough memory", "max_shard_bytes"):
            save()
    assert (os.listdir(tmp_path), checkpoints.steps) == (["run"], [1])


@pytest.mark.parametrize("moment", ["before the thread", "after the thread", "in Orbax"])
def test_a_save_after_ctrl_c_works_and_finds_no_litter(tmp_path, monkeypatch, moment):
    checkpoints = pt.Checkpoints(tmp_path, keep=1, sharded=moment == "in Orbax")
    start = threading.Thread.start

    def interrupted(thread, *_, **__):
        if moment == "after the thread":
            start(thread)
        raise KeyboardInterrupt

    where = (ocp.AsyncCheckpointer, "save") if moment == "in Orbax" else (threading.Thread, "start")
    with checkpoints, monkeypatch.context() as patch:
        patch.setattr(*where, interrupted)
        with pytest.raises(KeyboardInterrupt):
            checkpoints.save(1, {"n": 1})
    checkpoints.save(2, {"n": 2})
    assert checkpoints.load({"n": 0}) == (2, {"n": 2})
    assert os.listdir(tmp_path) == [checkpoints.path().name]


def test_a_signal_handler_in_the_middle_of_a_save_is_told_what_to_do(tmp_path, monkeypatch):
    checkpoints = pt.Checkpoints(tmp_path)
    monkeypatch.setattr(new_step, "plan_of", lambda *_: checkpoints.save(1, {}))
    with raises(ValueError, "signal handler", "set a flag"):
        checkpoints.save(1, {})


LEADER = """
import sys, paramtree as pt
from tests.storage.test_concurrency import version
checkpoints = pt.Checkpoints(sys.argv[1], keep=1, sharded=sys.argv[2] == "True")
for n in range(10**9):
    checkpoints.save(n, version(n))
"""


@both_formats
def test_a_follower_never_sees_a_torn_step(tmp_path, caplog, sharded):
    follower, step = pt.Checkpoints(tmp_path), 0
    with subprocess.Popen([sys.executable, "-c", LEADER, tmp_path, str(sharded)], cwd=ROOT) as lead:
        try:
            for _ in range(5 if sharded else 150):
                step, tree = follower.load(min_step=step + 1, timeout=120)
                assert tree == pt.Params(version(step))
                for tree in (follower.load()[1], pt.load(tmp_path)):
                    assert tree == pt.Params(version(int(tree["n"])))
            assert lead.poll() is None
        finally:
            lead.kill()
    assert not notices(caplog)


def test_a_follower_that_every_save_overtakes_holds_its_step(tmp_path, monkeypatch):
    learner, restore, steps = (
        saved(tmp_path, [0], keep=1, sharded=True),
        orbax_read._restore,
        [],
    )

    def overtaken(*args):
        is_held = any(name.startswith(".") for name in os.listdir(tmp_path))
        steps.append(len(steps) + 1)
        learner.save(steps[-1], {"n": steps[-1]})
        if not is_held:
            learner.wait()
        return restore(*args)

    monkeypatch.setattr(orbax_read, "_restore", overtaken)
    with learner:
        assert pt.Checkpoints(tmp_path).load({"n": 0}) == (3, {"n": 3})
    assert os.listdir(tmp_path) == names([4], True)
