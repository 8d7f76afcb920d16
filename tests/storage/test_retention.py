"""Which steps of a run stay, and going back to an earlier one."""

import dataclasses
import json
import os
import shutil
import time
import uuid
from contextlib import nullcontext
from functools import partial

import fsspec
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import paramtree as pt
from paramtree._storage import atomic, retention
from paramtree._storage.refusals import known_damage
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
    with checkpoints:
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
    with checkpoints:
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
def test_a_run_that_diverges_keeps_its_last_finite_step(tmp_path, sharded, form):
    for step, last in enumerate([1, 2, -np.inf, np.nan]):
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


def restart(folder, **options):
    """As another process would, which knows of no damage."""
    known_damage.clear()
    return pt.Checkpoints(folder, **options)


def spoil_data(step):
    """The header stays whole, so that only the checksums show it."""
    fs, path = fsspec.url_to_fs(str(step))
    if not path.endswith(".safetensors"):
        path = max(fs.find(f"{path}/ocdbt.process_0/d"), key=fs.size)
    data = bytearray(fs.cat_file(path))
    data[-2 if path.endswith(".safetensors") else len(data) // 2] += 1
    fs.pipe_file(path, bytes(data))


def noisy(last):
    """Large enough for a chunk in a file of its own."""
    return {"w": np.append(np.random.default_rng(0).random(2**12), last)}


@each_store
def test_each_leaf_keeps_the_last_step_in_which_it_was_finite(folder, sharded):
    with pt.Checkpoints(folder, keep=1, sharded=sharded) as checkpoints:
        for t in range(7):
            tree = {"metric": np.nan if t > 1 else 0.0, "w": np.inf if t > 4 else 1.0}
            checkpoints.save(t, tree | {"mask": -np.inf})
    assert checkpoints.steps == [1, 4, 6]
    assert saved(folder, [7], keep=1).steps == [7]


def test_a_step_that_lacks_a_leaf_is_not_its_good_step(tmp_path):
    trees = [{"w": 1.0, "ema": 1.0}, {"w": 1.0}, *[{"w": 1.0, "ema": np.nan}] * 3]
    with pt.Checkpoints(tmp_path) as checkpoints:
        for step, tree in enumerate(trees):
            checkpoints.save(step, tree)
    assert checkpoints.steps == [0, 2, 3, 4]


def test_steps_of_the_third_release_count_by_their_number_of_nans(tmp_path):
    for step, nan in enumerate([1, 1, 2]):
        leaves = {name: {"shape": [], "tags": [], "dtype": "float64"} for name in ("best", "w")}
        manifest = {"version": 1, "leaves": leaves, "step": {"milestone": False, "nan": nan}}
        tensors = {"best": np.array(np.nan), "w": np.array(np.nan if nan == 2 else 1.0)}
        file = tmp_path / names([step], False)[0]
        safetensors.numpy.save_file(tensors, file, {"paramtree": json.dumps(manifest)})
    checkpoints = pt.Checkpoints(tmp_path, keep=1)
    checkpoints.save(3, {"best": 0.5, "w": np.nan})
    assert checkpoints.steps == [1, 3]


@each_store
@pytest.mark.parametrize("role", ["best", "good"])
def test_a_step_of_another_program_is_verified_before_it_pushes_one_out(
    folder, sharded, role, caplog
):
    with pt.Checkpoints(folder, keep=2, sharded=sharded) as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, noisy(step), score=step if role == "best" else None)
    spoil_data(checkpoints.path(2))
    with restart(folder, keep=1) as checkpoints:
        checkpoints.save(3, noisy(3 if role == "best" else np.nan))
    assert checkpoints.steps == [1, 3]
    assert "step-00000002" in notices(caplog)[0]


@both_formats
@pytest.mark.parametrize(("read", "times"), [({}, 0), ({"scope": "n"}, 1), (None, 1)], ids=str)
def test_a_step_is_verified_once_unless_it_was_read_whole(
    tmp_path, monkeypatch, sharded, read, times
):
    pt.Checkpoints(tmp_path, sharded=sharded).save(1, {"w": 1.0, "n": 1}, score=1)
    verified, verify = [], retention._verify
    monkeypatch.setattr(retention, "_verify", lambda path: verified.append(verify(path)))
    with restart(tmp_path, keep=1) as checkpoints:
        if read is not None:
            checkpoints.load(**read)
        for step in range(2, 6):
            checkpoints.save(step, {}, score=0)
    assert (checkpoints.steps, len(verified)) == ([1, 5], times)


def test_a_step_that_cannot_be_verified_stays_and_pushes_none_out(tmp_path, monkeypatch):
    with pt.Checkpoints(tmp_path) as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, {}, score=step)

    def refuse(path):
        raise pt.FileAccessError("no descriptor")

    monkeypatch.setattr(retention, "_verify", refuse)
    assert saved(tmp_path, [3], keep=1).steps == [1, 2, 3]


@each_store
@pytest.mark.parametrize(
    "load",
    [
        lambda run, folder: run.load(step=2),
        lambda run, folder: pt.load(run.path(2)),
        lambda run, folder: pt.load(folder),
    ],
    ids=["step", "file", "folder"],
)
def test_damage_that_any_load_has_found_counts_for_nothing(folder, sharded, load):
    with pt.Checkpoints(folder, keep=2, sharded=sharded) as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, noisy(step), score=step)
    spoil_data(checkpoints.path(2))
    assert checkpoints.scores == {1: 1, 2: 2}
    with raises(ValueError, "damaged"):
        load(checkpoints, folder)
    assert (checkpoints.scores, checkpoints.best) == ({1: 1}, 1)
    checkpoints.save(3, noisy(np.nan))
    assert 1 in checkpoints.steps


@pytest.mark.parametrize("score", [None, np.nan])
def test_there_is_no_best_without_a_score(tmp_path, score):
    checkpoints = pt.Checkpoints(tmp_path)
    for step in (1, 2):
        assert checkpoints.scores == {}
        with raises(FileNotFoundError, "has a score", ".scores"):
            checkpoints.load(step=checkpoints.best)
        checkpoints.save(step, {}, score=score)


@each_store
@pytest.mark.parametrize(
    ("change", "scores"),
    [({}, {1: 0.5}), ({"w": np.zeros(2)}, {}), ({"name": "b"}, {}), ({"w": np.ones((1, 2))}, {})],
    ids=["same", "values", "text", "shape"],
)
def test_a_step_that_is_saved_again_keeps_its_score_only_for_the_same_data(
    folder, sharded, change, scores
):
    tree = {"w": np.ones(2), "name": "a"}
    pt.Checkpoints(folder, sharded=sharded).save(1, tree, score=0.5)
    with pt.Checkpoints(folder, sharded=sharded) as checkpoints:
        checkpoints.save(1, tree | change, metadata={"last": True})
    assert checkpoints.scores == scores


@dataclasses.dataclass
class Row:
    """A step in the model of a run."""

    step: int
    tree: dict
    score: object
    is_damaged: bool = False
    is_found: bool = False  # The program that runs knows of the damage.


def ranked(rows):
    scored = [row for row in rows if row.score is not None and not np.isnan(float(row.score))]
    return sorted(scored, key=lambda row: -float(row.score))


def must_stay(rows, keep_best):
    """The best and the last good ones among `rows`."""
    bad = [leaf for leaf, x in rows[-1].tree.items() if not np.isfinite(x)]
    good = [[row for row in rows if np.isfinite(row.tree[leaf])][-1:] for leaf in bad]
    return {row.step for group in (ranked(rows)[:keep_best], *good) for row in group}


VALUES = st.sampled_from([1.0, 1.0, 2.0, np.nan, np.inf, -np.inf])
SCORES = st.sampled_from([None, np.nan, -np.inf, 0, 1.0, jnp.bfloat16(1), jnp.int32(2), np.inf])
TREES = st.fixed_dictionaries({"w": VALUES, "metric": VALUES})
SAVES = st.tuples(st.sampled_from(["next", "next", "next", "again"]), st.tuples(TREES, SCORES))
OTHERS = st.tuples(st.sampled_from(["restart", "remove", "damage", "load"]), st.integers(0, 9))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("folder", "examples"), [("disk", 150), ("bucket", 10)], indirect=["folder"]
)
def test_what_stays_is_what_a_plain_list_keeps(folder, examples):
    @settings(max_examples=examples)
    @given(st.integers(1, 3), st.integers(0, 2), st.lists(SAVES | OTHERS, min_size=8, max_size=20))
    def check(keep, keep_best, events):
        run = f"{folder}/{uuid.uuid4().hex}"
        start = partial(restart, run, keep=keep, keep_every=7, keep_best=keep_best)
        checkpoints, rows = start(), []
        for event, value in events:
            row = rows[value % len(rows)] if rows and isinstance(value, int) else None
            if event in ("next", "again"):
                rows = save_and_check(checkpoints, rows, event, *value, keep, keep_best)
            elif event == "remove" and row:
                checkpoints.remove(row.step)
                rows.remove(row)
            elif event == "load" and row:
                with raises(ValueError, "checksum") if row.is_damaged else nullcontext():
                    checkpoints.load(step=row.step)
                row.is_found = row.is_damaged
            else:  # Damage comes about between two programs.
                if event == "damage" and row and not row.is_damaged:
                    spoil_data(checkpoints.path(row.step))
                    row.is_damaged = True
                checkpoints = start()
                rows = [dataclasses.replace(row, is_found=False) for row in rows]
            assert checkpoints.steps == [row.step for row in rows]
            # Damage that no load has found may or may not have been found by a save.
            scores = checkpoints.scores
            counted = [row for row in rows if not row.is_damaged or row.step in scores]
            assert not any(row.is_found for row in counted)
            assert scores == {row.step: row.score for row in ranked(counted)}
            assert not scores or checkpoints.best == ranked(counted)[0].step

    check()


def save_and_check(checkpoints, rows, event, tree, score, keep, keep_best):
    step = (rows[-1].step if rows else 0) + (event == "next")
    checkpoints.save(step, tree, score=score)
    if score is None and rows and rows[-1].step == step and not pt.diff(rows[-1].tree, tree):
        score = rows[-1].score
    rows = [row for row in rows if row.step != step] + [Row(step, tree, score)]
    whole = [row for row in rows if not row.is_damaged]
    always = must_stay(whole, keep_best) | {row.step for row in rows if row.step % 7 == 0}
    newest = [row.step for row in rows if not row.is_found][-keep:]
    found = set(checkpoints.steps)
    # Unnoticed damage may take a place among the newest, but never that of the best or a good step.
    assert found >= always | {row.step for row in whole if row.step in newest}
    allowed = always | {row.step for row in whole[-keep:]}
    assert found - allowed <= {row.step for row in rows if row.is_damaged}
    return [row for row in rows if row.step in found]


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
        with restart(tmp_path) as checkpoints:
            checkpoints.load()
            checkpoints.save(step, 1.0, score=0.2)
    assert (checkpoints.steps, checkpoints.best) == ([0, 3, 4, 5], 0)


def test_a_follower_finds_the_step_that_has_just_replaced_the_best(tmp_path, monkeypatch):
    learner, read = pt.Checkpoints(tmp_path, keep=2), retention._read_manifest
    for step, score in enumerate([5, 1, 2]):
        learner.save(step, {}, score=score)
    learner.wait()

    def overtaken(path):
        monkeypatch.setattr(retention, "_read_manifest", read)
        learner.save(3, {}, score=6)
        learner.wait()
        return read(path)

    monkeypatch.setattr(retention, "_read_manifest", overtaken)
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
    read = retention._read_manifest

    def refused(path):
        if path.name == names([1], False)[0]:
            raise pt.FileAccessError("no descriptor")
        return read(path)

    with monkeypatch.context() as patch:
        patch.setattr(retention, "_read_manifest", refused)
        assert saved(tmp_path, [2], keep=1).steps == [1, 2]
    assert "no descriptor" in notices(caplog)[0]
    assert saved(tmp_path, [3], keep=1).steps == [3]


def test_a_new_step_that_cannot_be_read_back_costs_no_good_one(tmp_path, monkeypatch):
    def refuse(path):
        raise pt.FileAccessError("the server is busy")

    checkpoints = pt.Checkpoints(tmp_path, keep=1)
    checkpoints.save(1, 1.0)
    with monkeypatch.context() as patch:
        patch.setattr(retention, "_read_manifest", refuse)
        checkpoints.save(2, np.nan)
    checkpoints.save(3, np.nan)
    assert checkpoints.steps == [1, 3]
