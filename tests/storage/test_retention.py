"""Which steps of a run stay, and going back to an earlier one."""

import os
import shutil
import time
import uuid
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import paramtree as pt
from paramtree._storage import atomic, step_folder
from tests.helpers import MESHES, named, notices, raises
from tests.storage.test_checkpoint_faults import damage
from tests.storage.test_checkpoints import (
    FIXTURE,
    both_formats,
    disk_and_bucket,
    each_store,
    listed,
    names,
    saved,
)


@disk_and_bucket
def test_a_step_below_the_newest_raises_with_a_remedy_that_works(folder):
    checkpoints = saved(folder, [100, 200, 300])
    remedy = "checkpoints.remove(*(n for n in checkpoints.steps if n > 110))"
    with raises(ValueError, "step 110 is below step 300", "new directory", remedy):
        checkpoints.save(110, {"n": 110})
    assert checkpoints.load({"n": 0}) == (300, {"n": 300})
    eval(remedy, {"checkpoints": checkpoints})
    assert saved(folder, [110]).steps == [100, 110]


@both_formats
def test_going_back_takes_in_the_step_that_is_being_written(tmp_path, monkeypatch, sharded):
    checkpoints = saved(tmp_path, [100, 200], sharded=sharded)
    monkeypatch.setattr(atomic, "_flush_all", lambda _: time.sleep(0.2))
    checkpoints.save(300, {"n": 300})
    checkpoints.remove(*(n for n in checkpoints.steps if n > 100))
    assert checkpoints.load({"n": 0}) == (100, {"n": 100})
    checkpoints.save(110, {"n": 110}, metadata={"again": True})
    assert pt.metadata(checkpoints.path(110)) == {"again": True}


@each_store
def test_remove_waits_for_the_write_and_takes_all_or_none(folder, sharded):
    checkpoints = saved(folder, [0, 10], keep_every=10, sharded=sharded)
    checkpoints.save(20, {"n": 20})
    with raises(FileNotFoundError, "no finished step 5", "20, 10, 0"):
        checkpoints.remove(10, 5)
    with raises(TypeError, "one integer"):
        checkpoints.remove([10])
    checkpoints.save(30, {"n": 30})
    checkpoints.remove(np.int64(10), 30)
    checkpoints.remove()
    assert listed(folder) == names([0, 20], sharded)


@each_store
def test_a_step_that_load_passed_over_blocks_no_save_and_takes_no_slot(folder, sharded):
    checkpoints = saved(folder, [100, 200], keep=2, sharded=sharded)
    damage(checkpoints.path(200))
    with raises(ValueError, "below step 200"):
        checkpoints.save(150, {"n": 150})
    assert checkpoints.load()[0] == 100
    for step, kept in ((150, [100, 150, 200]), (160, [150, 160, 200]), (210, [160, 200, 210])):
        checkpoints.save(step, {"n": step})
        assert checkpoints.load({"n": 0}) == (step, {"n": step})
        assert checkpoints.steps == kept


@disk_and_bucket
def test_a_passed_over_step_counts_again_once_it_is_saved_again(folder):
    checkpoints = saved(folder, [1, 3])
    damage(checkpoints.path(3))
    checkpoints.load()
    saved(folder, [3])
    with raises(ValueError, "below step 3"):
        checkpoints.save(2, {"n": 2})


@each_store
def test_a_milestone_outlives_other_options_and_a_second_save(folder, sharded):
    saved(folder, [2, 3, 4], keep=1, keep_every=2, sharded=sharded)
    assert saved(folder, [4, 5, 6], keep=1).steps == [2, 4, 6]


def split(x):
    return jax.device_put(jnp.asarray(x), named(MESHES["auto8"](), "data"))


@both_formats
@pytest.mark.parametrize(
    "form",
    [split, lambda x: pt.pack({"a": x.astype(jnp.bfloat16), "b": jnp.bfloat16(0)}), sum],
    ids=["split", "packed", "scalar"],
)
def test_a_run_that_diverges_keeps_its_last_step_without_nan(tmp_path, sharded, form):
    for step, last in enumerate([1, np.inf, np.nan, np.nan]):
        with pt.Checkpoints(tmp_path, keep=1, sharded=sharded) as checkpoints:
            checkpoints.save(step, {"w": form(np.float32([0] * 7 + [last]))})
    assert checkpoints.steps == [1, 3]


@disk_and_bucket
def test_a_nan_that_is_there_on_purpose_hides_no_divergence(folder):
    for step, w in enumerate([1.0, 2.0, np.nan, np.nan]):
        with pt.Checkpoints(folder, keep=1) as checkpoints:
            checkpoints.save(step, {"w": w, "best": np.nan})
    assert checkpoints.steps == [1, 3]


@disk_and_bucket
def test_the_last_good_step_is_one_that_loads(folder):
    with pt.Checkpoints(folder, keep=2) as checkpoints:
        checkpoints.save(1, 1.0)
        checkpoints.save(2, 2.0)
        checkpoints.wait()
        damage(checkpoints.path(2))
        for step in (3, 4, 5):
            checkpoints.save(step, np.nan)
    assert checkpoints.steps == [1, 4, 5]


SCORES = st.sampled_from([None, np.nan, -np.inf, 0, 1.0, jnp.bfloat16(1), jnp.int32(2), np.inf])
SAVES = st.tuples(st.sampled_from(["good", "good", "nan", "again"]), SCORES)
OTHERS = st.tuples(st.sampled_from(["restart", "remove"]), st.integers(0, 9))


@disk_and_bucket
@given(st.integers(1, 3), st.integers(0, 2), st.lists(SAVES | SAVES | OTHERS, max_size=14))
def test_what_stays_is_what_a_plain_list_keeps(folder, keep, keep_best, events):
    run, kept = f"{folder}/{uuid.uuid4().hex}", []  # Each is a step, whether it is good, its score.
    start = partial(pt.Checkpoints, run, keep=keep, keep_every=5, keep_best=keep_best)

    def ranked():
        scored = [row for row in kept if row[2] is not None and not np.isnan(float(row[2]))]
        return sorted(scored, key=lambda row: -float(row[2]))

    checkpoints = start()
    for event, value in events:
        if event == "restart":
            checkpoints = start()
        elif event == "remove":
            checkpoints.remove(*[kept.pop(value % len(kept))[0]] if kept else [])
        else:
            step = (kept[-1][0] if kept else 0) + (event != "again")
            checkpoints.save(step, np.nan if event == "nan" else 1.0, score=value)
            if value is None and kept and kept[-1][0] == step:
                value = kept[-1][2]
            kept = [row for row in kept if row[0] != step] + [(step, event != "nan", value)]
            stay = kept[-keep:] + [row for row in kept if row[1]][-1:] + ranked()[:keep_best]
            kept = [row for row in kept if row[0] in [n for n, *_ in stay] or row[0] % 5 == 0]
        assert checkpoints.steps == [row[0] for row in kept]
        assert checkpoints.best == (ranked()[0][0] if ranked() else None)


@both_formats
def test_the_best_step_outlives_a_restart_without_scores_unless_it_is_damaged(
    tmp_path, sharded, caplog
):
    with pt.Checkpoints(tmp_path, keep=1, keep_best=2, sharded=sharded) as checkpoints:
        for step, score in enumerate([2**60, 2**60 + 1, 0]):
            checkpoints.save(step, {"n": step}, score=score)
    assert (checkpoints.steps, checkpoints.best) == ([0, 1, 2], 1)
    restarted = saved(tmp_path, [3, 4], keep=1, keep_best=2)
    assert restarted.load({"n": 0}, step=restarted.best) == (1, {"n": 1})
    (restarted.path(1) / "_CHECKPOINT_METADATA" if sharded else restarted.path(1)).write_text("{")
    assert pt.Checkpoints(tmp_path).best == 0
    assert "step-00000001" in notices(caplog)[0]


def test_a_step_whose_data_is_damaged_does_not_push_out_the_best_after_a_restart(tmp_path):
    with pt.Checkpoints(tmp_path) as checkpoints:
        for step, score in enumerate([0.8, 0.1, 0.9]):
            checkpoints.save(step, 1.0, score=score)
    checkpoints.path().write_bytes(checkpoints.path().read_bytes()[:-1] + b"x")
    for step in (3, 4, 5):
        with pt.Checkpoints(tmp_path) as checkpoints:
            checkpoints.load()
            checkpoints.save(step, 1.0, score=0.2)
    assert (checkpoints.steps, checkpoints.best) == ([0, 3, 4, 5], 0)


def test_a_follower_finds_the_step_that_has_just_replaced_the_best(tmp_path, monkeypatch):
    learner, read = pt.Checkpoints(tmp_path, keep=2), step_folder._read_record
    for step, score in enumerate([5, 1, 2]):
        learner.save(step, {}, score=score)
    learner.wait()

    def overtaken(path):
        monkeypatch.setattr(step_folder, "_read_record", read)
        learner.save(3, {}, score=6)
        learner.wait()
        return read(path)

    monkeypatch.setattr(step_folder, "_read_record", overtaken)
    assert pt.Checkpoints(tmp_path).best == 3


def test_a_run_of_an_older_release_keeps_its_milestones_and_its_good_steps(tmp_path):
    for name in names([0, 10, 18, 19], False):
        shutil.copy(FIXTURE / "step-00000100.safetensors", tmp_path / name)
    with pt.Checkpoints(tmp_path, keep=2) as checkpoints:
        checkpoints.save(20, np.nan)
    assert checkpoints.steps == [0, 10, 18, 19, 20]
    for name in names([18, 20], False):
        os.remove(tmp_path / name)
    shutil.copy(FIXTURE / "step-00000100.safetensors", tmp_path / names([20], False)[0])
    assert saved(tmp_path, [21, 22], keep=2).steps == [0, 10, 21, 22]


def test_a_step_that_cannot_be_judged_stays(tmp_path, monkeypatch, caplog):
    saved(tmp_path, [1], keep=1)
    read = step_folder._read_record

    def refused(path):
        if path.name == names([1], False)[0]:
            raise pt.FileAccessError("no descriptor")
        return read(path)

    with monkeypatch.context() as patch:
        patch.setattr(step_folder, "_read_record", refused)
        assert saved(tmp_path, [2], keep=1).steps == [1, 2]
    assert "no descriptor" in notices(caplog)[0]
    assert saved(tmp_path, [3], keep=1).steps == [3]
