"""`Checkpoints` where nothing goes wrong but the caller's arguments."""

import gc
import os
import pickle
import sys
import threading
import tracemalloc
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path

import fsspec
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors

import paramtree as pt
from paramtree._inspect.command import main
from paramtree._storage import atomic, transfer
from paramtree._storage.formats import orbax_write
from paramtree._storage.formats import safetensors as our_safetensors
from tests.helpers import (
    MESHES,
    ROOT,
    addresses,
    assert_laid_out_alike,
    assert_same,
    both_axis_types,
    named,
    needs_offloading,
    notices,
    python,
    raises,
    random_tree,
)
from tests.storage.test_round_trip import awkward, fixture_state

pytestmark = pytest.mark.core

both_formats = pytest.mark.parametrize("sharded", [False, True], ids=["file", "sharded"])
disk_and_bucket = pytest.mark.parametrize("folder", ["disk", "bucket"], indirect=True)
each_store = pytest.mark.parametrize(
    ("folder", "sharded"),
    [("disk", False), ("disk", True), ("bucket", False)],
    indirect=["folder"],
    ids=["file", "sharded", "bucket"],
)


def listed(folder):
    fs, path = fsspec.url_to_fs(str(folder), use_listings_cache=False)
    return sorted(Path(x["name"]).name for x in fs.ls(path, detail=True)) if fs.exists(path) else []


def names(steps, sharded):
    return [f"step-{step:08d}{'' if sharded else '.safetensors'}" for step in steps]


def saved(folder, steps, **options):
    with pt.Checkpoints(folder, **options) as checkpoints:
        for step in steps:
            checkpoints.save(step, {"n": step})
    return checkpoints


@contextmanager
def held_back(monkeypatch):
    """No write gets as far as its swap before the block ends."""
    go, flush = threading.Event(), atomic._flush_all
    monkeypatch.setattr(atomic, "_flush_all", lambda new: (go.wait(60), flush(new)))
    try:
        yield
    finally:
        go.set()


@each_store
def test_the_newest_steps_and_the_multiples_are_kept(folder, sharded):
    checkpoints = saved(
        folder, [0, 5, 10, 15, 25, 10**8 + 1], keep=2, keep_every=10, sharded=sharded
    )
    assert checkpoints.steps == [0, 10, 25, 10**8 + 1]
    assert listed(folder) == names(checkpoints.steps, sharded)
    assert checkpoints.path() == type(folder)(f"{folder}/{names([10**8 + 1], sharded)[0]}")
    assert checkpoints.load({"n": 0}) == (10**8 + 1, {"n": 10**8 + 1})
    assert checkpoints.load(step=np.int64(10)) == (10, pt.Params({"n": 10}))
    assert pt.load(checkpoints.path(25))["n"] == 25


@disk_and_bucket
def test_three_steps_are_kept_unless_all_are(folder):
    assert saved(f"{folder}/a", range(6)).steps == [3, 4, 5]
    assert saved(f"{folder}/b", jnp.arange(6), keep=None).steps == list(range(6))


@disk_and_bucket
def test_nothing_is_on_disk_before_the_first_save(folder):
    with pt.Checkpoints(f"{folder}/a/b") as checkpoints:
        assert checkpoints.steps == []
        for call in (checkpoints.load, checkpoints.path):
            with raises(FileNotFoundError, "no finished step", "a/b"):
                call()
    assert not listed(folder)
    saved(f"{folder}/a/b", [1, 2])
    for call in (checkpoints.load, checkpoints.path):
        with raises(FileNotFoundError, "no finished step 3", "2, 1"):
            call(step=3)


def test_a_step_is_replaced_in_either_format_and_readers_see_both(tmp_path, caplog):
    saved(tmp_path, [1])
    for value, sharded in enumerate([False, False, True, True, False, True]):
        checkpoints = pt.Checkpoints(tmp_path, sharded=sharded)
        checkpoints.save(2, {"n": value})
        assert checkpoints.load({"n": 0}) == (2, {"n": value})
        assert sorted(os.listdir(tmp_path)) == names([1], False) + names([2], sharded)
    assert saved(tmp_path, [3], keep=1).steps == [3]
    assert not notices(caplog)


@both_formats
def test_other_files_are_never_touched(tmp_path, sharded):
    mine = ["notes.txt", "step-1.safetensors", "step-000000001.safetensors", "step-00000001.json"]
    mine += ["step-00000000/plot.png", "step-00000007", ".best.saving-0/x", "elsewhere/a"]
    for name in mine:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    saved(tmp_path, [1], sharded=True)
    (tmp_path / "step-00000001" / "score.txt").write_text("mine")
    linked = saved(tmp_path / "elsewhere", [2], sharded=sharded)
    (tmp_path / linked.path().name).symlink_to(linked.path())
    assert pt.Checkpoints(tmp_path).steps == [1, 2]
    assert saved(tmp_path, [3], keep=1, sharded=sharded).steps == [3]
    assert all((tmp_path / name).read_text() == "mine" for name in mine)
    assert os.listdir(tmp_path / "step-00000001") == ["score.txt"]
    assert linked.load({"n": 0}) == (2, {"n": 2})


def changing_run():
    """Each kind of leaf that its owner can donate or change, and the NumPy arrays behind them."""
    mesh = MESHES["auto8"]()
    raw = np.empty(4 * 2**12 + 16, np.float32)
    rows = raw[-raw.ctypes.data % 64 // 4 :][: 4 * 2**12].reshape(4, -1)  # JAX shares such memory.
    rows[:] = np.arange(rows.size).reshape(rows.shape)
    on_devices = {
        "awkward": awkward(),
        "packed": pt.pack(pt.merge(random_tree(), {"alone": np.ones(2, jnp.bfloat16)})),
        "tiny": jnp.asarray(np.array([1, 0x7FC00001], np.uint32).view(np.float32)),
        "shared": jax.device_put(rows[0]),
        "split": jax.device_put(rows[1], named(mesh, "data")),
        "replicated": jax.device_put(rows[2], named(mesh)),
    }
    return {"jax": on_devices, "replay": rows[3], "wide": np.array([2**40]), "n": 2**35}, rows


@both_formats
def test_the_caller_may_donate_or_change_anything_while_it_is_written(
    tmp_path, monkeypatch, sharded
):
    (run, rows), (expected, _) = changing_run(), changing_run()
    checkpoints, metadata = pt.Checkpoints(tmp_path, sharded=sharded), {"losses": [1.0]}
    changed, write = threading.Event(), safetensors.serialize_file
    monkeypatch.setattr(safetensors, "serialize_file", lambda *a: (changed.wait(60), write(*a)))
    with checkpoints, held_back(monkeypatch):
        checkpoints.save(1, run, metadata=metadata)
        rows[:], run["wide"][0] = -1, 0
        metadata["losses"].append(2.0)
        packed = run["jax"]["packed"]
        pt.polyak(packed, source=pt.map(jnp.zeros_like, packed), tau=1.0, donate=True)
        assert all(x.is_deleted() for x in jax.tree.leaves(packed))
        changed.set()
        assert pt.Checkpoints(tmp_path).steps == []
    _, found = checkpoints.load(expected)
    assert_same(found["jax"], expected["jax"])
    assert_laid_out_alike(found["jax"]["split"], expected["jax"]["split"])
    assert found["replay"].tolist() == expected["replay"].tolist()
    assert found["replay"].flags.writeable
    assert (found["wide"].tolist(), found["n"]) == ([2**40], 2**35)
    assert pt.metadata(checkpoints.path(1)) == pt.metadata(tmp_path) == {"losses": [1.0]}


def test_orbax_gets_no_memory_that_the_caller_can_change(tmp_path, monkeypatch):
    import orbax.checkpoint as ocp

    (run, rows), save = changing_run(), ocp.AsyncCheckpointer.save

    def change_and_save(*args, **kw):
        jax.block_until_ready(kw["args"].item)
        rows[:] = -1
        save(*args, **kw)

    monkeypatch.setattr(ocp.AsyncCheckpointer, "save", change_and_save)
    with pt.Checkpoints(tmp_path, sharded=True) as checkpoints:
        checkpoints.save(1, run)
    _, found = checkpoints.load(where=["replay", "jax/shared", "jax/split", "jax/replicated"])
    assert [float(x.min()) for x in found.values()] == [2 * 2**12, 0, 2**12, 3 * 2**12]


@both_formats
@needs_offloading
def test_offloaded_arrays_are_copied_beside_an_accelerator_too(tmp_path, monkeypatch, sharded):
    """There the host's view of such an array is no copy, and donating it would change the step."""
    monkeypatch.setattr(transfer, "_platform", lambda x: "gpu")
    held, mesh = [], MESHES["auto8"]()
    module, name = (orbax_write, "stage") if sharded else (our_safetensors, "gather_bytes")
    snapshot = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *a, **kw: held.append(snapshot(*a, **kw)) or held[0])
    rows = jnp.arange(2.0**13)
    shardings = {"one": rows.sharding, "replicated": named(mesh), "split": named(mesh, "data")}
    tree = {
        n: jax.device_put(rows, s.with_memory_kind("pinned_host")) for n, s in shardings.items()
    }
    with pt.Checkpoints(tmp_path, sharded=sharded) as checkpoints:
        checkpoints.save(1, tree)
    for x, copy in zip(tree.values(), held[0].leaves, strict=True):
        own = addresses(copy) if isinstance(copy, jax.Array) else {copy.ctypes.data}
        assert own.isdisjoint(addresses(x))
    assert_same(checkpoints.load()[1], dict.fromkeys(tree, rows))


@both_formats
def test_an_accelerator_sends_all_arrays_at_once_and_keeps_no_copy(tmp_path, monkeypatch, sharded):
    """JAX leaves what it has fetched on the array that it was asked of, so that is none of ours."""
    split = jax.device_put(jnp.arange(8.0), named(MESHES["auto8"](), "data"))
    tree = {"a": jnp.ones(3), "b": jnp.zeros(2, jnp.int4), "key": jax.random.key(1), "split": split}
    kind, events = type(split), []
    start, wait = kind.copy_to_host_async, transfer.Transfer.result
    with monkeypatch.context() as patch, pt.Checkpoints(tmp_path, sharded=sharded) as checkpoints:
        patch.setattr(transfer, "_platform", lambda x: "gpu")
        patch.setattr(kind, "copy_to_host_async", lambda x: (events.append(x), start(x)))
        patch.setattr(
            transfer.Transfer, "result", lambda *a, **kw: events.append(None) or wait(*a, **kw)
        )
        checkpoints.save(1, tree)
    started = [x is not None for x in events]
    count = 3 if sharded else 3 + 8  # Orbax fetches the shards of a directory.
    assert started[: count + 1] == [True] * count + [False]
    ours = [tree["a"], tree["b"], split, *(shard.data for shard in split.addressable_shards)]
    assert not {*map(id, ours)} & {*map(id, events)}
    assert [x._npy_value for x in ours] == [None] * len(ours)
    assert_same(checkpoints.load(tree)[1], tree)


@pytest.mark.parametrize("case", ["file", "sharded", "failing"])
def test_memory_holds_one_snapshot_at_most_and_none_afterwards(tmp_path, monkeypatch, case):
    size = 2**24
    tree = {"replay": np.ones(size // 2, np.uint8), "w": jnp.ones(size // 8)}
    checkpoints = saved(tmp_path, [0], sharded=case == "sharded")
    if case == "failing":
        monkeypatch.setattr(os, "fsync", lambda _: 1 / 0)
    gc.disable()
    tracemalloc.start()
    try:
        with checkpoints:
            for step in range(4):
                checkpoints.save(step, tree)
                if case == "failing":
                    with raises(OSError, "division"):
                        checkpoints.wait()
        now, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert now < size / 4
    assert size <= peak < 1.25 * size


@pytest.mark.slow
@pytest.mark.parametrize("way", ["background", "at once", "pt.save"])
def test_no_copy_stays_with_a_split_array_that_the_caller_keeps(tmp_path, way):
    if not (pages := Path("/proc/self/statm")).exists():
        pytest.skip("this system does not count a process's pages")
    x = jax.device_put(jnp.ones(2**25), named(MESHES["auto8"](), "data")).block_until_ready()
    checkpoints, before = saved(tmp_path, [0]), int(pages.read_text().split()[1])
    if way == "pt.save":
        pt.save(tmp_path / "a.safetensors", x)
    else:
        with checkpoints if way == "background" else nullcontext():
            checkpoints.save(1, x)
    grown = int(pages.read_text().split()[1]) - before
    assert grown * os.sysconf("SC_PAGE_SIZE") < x.nbytes / 2


@both_formats
@both_axis_types
def test_a_leaf_comes_back_as_weakly_typed_as_it_was_saved(tmp_path, mesh, sharded):
    split = jax.device_put(jnp.full((8, 2), -0.0), named(mesh, "data", "model"))
    run = {
        "rate": jnp.asarray(0.9),
        "n": jnp.full((0, 2), 3),
        "split": split,
        "firm": jnp.float32(1),
    }
    checkpoints = pt.Checkpoints(tmp_path, sharded=sharded)
    checkpoints.save(1, run)
    _, found = checkpoints.load(run | {"rate": jnp.float32(0), "firm": jnp.asarray(0.0)})
    assert_same(found, run)
    assert_laid_out_alike(found, run)
    assert {name for name, x in found.items() if x.weak_type} == {"rate", "n", "split"}
    assert (found["rate"] * jnp.bfloat16(1)).dtype == jnp.bfloat16
    assert checkpoints.load(jnp.float16(0), scope="rate")[1].dtype == jnp.float16


STRANGERS = [np.random.default_rng(0), deque([np.ones(2)]), bytearray(2)]


@pytest.mark.parametrize("stranger", STRANGERS, ids=type)
def test_data_that_would_be_left_out_raises(tmp_path, stranger):
    checkpoints = pt.Checkpoints(tmp_path)
    for _ in range(2):
        with raises(TypeError, "extra", "no pytrees", "rng.bit_generator.state"):
            checkpoints.save(1, {"w": 1.0, "extra": stranger})
    assert not os.listdir(tmp_path)
    checkpoints.save(1, {"w": 1.0, "name": "sac", "activation": jax.nn.relu})
    assert checkpoints.load() == (1, pt.Params({"w": 1.0}))


@pytest.mark.parametrize(
    ("call", "error", "phrase"),
    [
        (lambda c: pt.Checkpoints("a", keep=0), ValueError, "keep is from 1"),
        (lambda c: pt.Checkpoints("a", keep_every=1e3), TypeError, "keep_every is one integer"),
        (lambda c: pt.Checkpoints("memory://a", sharded=True), ValueError, "without sharded"),
        (lambda c: pt.Checkpoints("a", keep_best=-1), ValueError, "keep_best is from 0"),
        (lambda c: c.save(1, {}, score=jnp.ones(2)), TypeError, "take the mean"),
        (lambda c: c.save(1, {}, score="0.5"), TypeError, "one real number"),
        (lambda c: c.save(1, {}, score=1j), TypeError, "one real number"),
        (lambda c: jax.jit(lambda x: c.save(1, {}, score=x))(1.0), TypeError, "outside jit"),
        (lambda c: c.save(-1, {}), ValueError, "step is from 0"),
        (lambda c: c.save(True, {}), TypeError, "one integer"),
        (lambda c: c.save({"w": 1.0}, 1), TypeError, "step is one integer, not {'w'"),
        (lambda c: c.save(jnp.ones(2, int), {}), TypeError, "one integer"),
        (lambda c: jax.jit(lambda n: c.save(n, {}))(1), TypeError, "outside jit"),
        (lambda c: jax.jit(lambda w: c.save(1, w))(1.0), TypeError, "outside jit"),
        (lambda c: c.save(1, {}, metadata={"w": np.ones(1)}), TypeError, "metadata['w']"),
        (lambda c: c.load(step=1, min_step=2), ValueError, "Pass one of them"),
        (lambda c: c.load(timeout=float("nan")), ValueError, "timeout is 0 or more"),
    ],
)
def test_arguments_that_cannot_work_raise_at_once(tmp_path, call, error, phrase):
    with raises(error, phrase):
        call(pt.Checkpoints(tmp_path))
    assert not os.listdir(tmp_path)


def test_a_file_is_no_directory_of_steps(tmp_path):
    (tmp_path / "run").write_text("mine")
    checkpoints = pt.Checkpoints(tmp_path / "run")
    for call in (checkpoints.load, lambda: checkpoints.save(1, {})):
        with raises(OSError, "Not a directory", "run"):
            call()


@disk_and_bucket
def test_keywords_go_to_load_and_a_misfit_passes_over_nothing(folder):
    checkpoints = saved(folder, [1])
    checkpoints.save(2, {"params": random_tree()})
    assert checkpoints.load(scope="params", where="fc1") == (2, random_tree().select("fc1"))
    with raises(ValueError, "step-00000002", "not in like", "scope="):
        checkpoints.load({"n": 0})
    with raises(TypeError, "no argument min_version", "min_step"):
        checkpoints.load(min_step=9, timeout=None, min_version=9)


@disk_and_bucket
def test_a_reader_waits_for_a_step(folder):
    reader = pickle.loads(pickle.dumps(pt.Checkpoints(f"{folder}/run", keep=1)))
    assert repr(reader).endswith("run', keep=1, keep_every=None, keep_best=1, sharded=False)")
    with raises(TimeoutError, "step 3", "has no whole step"):
        reader.load(min_step=3)
    saved(f"{folder}/run", [2])
    with raises(TimeoutError, "0.05 s", "step 3", "is at step 2"):
        reader.load(min_step=3, timeout=0.05)
    with ThreadPoolExecutor(1) as pool:
        found = pool.submit(reader.load, {"n": 0}, min_step=4, timeout=60)
        saved(f"{folder}/run", [3, 5])
        assert found.result() == (5, {"n": 5})


@both_formats
def test_load_and_the_command_open_the_newest_step(tmp_path, capsys, sharded):
    saved(tmp_path, [99_999_999], sharded=not sharded)
    newest = saved(tmp_path, [100_000_000], sharded=sharded).path()
    pt.save(tmp_path / "best.safetensors", {"best": 1})
    assert pt.load(tmp_path)["n"] == 100_000_000
    assert main(["diff", str(tmp_path), str(newest)]) == 0
    (newest / "_METADATA" if sharded else newest).write_bytes(b"")
    with raises(ValueError, newest.name):
        pt.load(tmp_path)
    assert main(["show", str(tmp_path)]) == 2
    (index := tmp_path / "x.safetensors.index.json").write_text(
        '{"weight_map": {"best": "best.safetensors"}}'
    )
    with raises(ValueError, newest.name, index.name, "Name the one"):
        pt.load(tmp_path)
    index.unlink()
    pt.save(tmp_path / "model.safetensors", {"model": 1})
    with raises(ValueError, newest.name, "'model.safetensors'"):
        pt.load(tmp_path)


def test_the_command_lists_a_runs_scores_and_compares_an_export_with_it(tmp_path, capsys):
    with pt.Checkpoints(tmp_path / "run", keep=None) as checkpoints:
        for step, score in ((5, -1.5), (10, 2), (15, None), (20, np.nan)):
            tree, notes = {"params": random_tree(), "n": step}, {"seed": 7, "a\x1b": "\x9bü"}
            checkpoints.save(step, tree, score=score, metadata=notes)
    assert main(["show", str(tmp_path / "run")]) == 0
    lines = capsys.readouterr().out.splitlines()
    steps = ["  5   score -1.5", "  10  score 2, the best", "  15", "  20  score nan"]
    assert lines[:6] == ["Steps:", *steps, "Step 20:"]
    assert lines[-3:] == ["Metadata:", "  seed   7", r'  a\x1b  "\x9bü"']
    pt.save(export := str(tmp_path / "export.safetensors"), {"model": random_tree()})
    command = ["diff", str(tmp_path / "run"), export, "--scope-a"]
    assert main([*command, "params", "--scope-b", "model"]) == 0
    assert main([*command, "params"]) == 1
    assert main([*command, "parms"]) == 2
    assert "did you mean 'params'" in capsys.readouterr().err


@both_formats
@pytest.mark.parametrize("damaged", [2, 3])
def test_the_command_marks_a_damaged_step(tmp_path, capsys, sharded, damaged):
    with pt.Checkpoints(tmp_path, sharded=sharded) as checkpoints:
        for step in (1, 2, 3):
            checkpoints.save(step, {"n": step}, score=5 if step == damaged else -step)
    path = checkpoints.path(damaged)
    (path / "_CHECKPOINT_METADATA" if sharded else path).write_text("{")
    assert main(["show", str(tmp_path)]) == (2 if damaged == 3 else 0)
    rows = {1: "score -1, the best", 2: "score -2", 3: "score -3", damaged: "damaged"}
    shown = capsys.readouterr()
    assert shown.out.splitlines()[1:4] == [f"  {n}  {text}" for n, text in rows.items()]
    assert ("paramtree: Cannot load" in shown.err) == (damaged == 3)


def test_an_odd_directory_name_works_with_orbax(tmp_path):
    checkpoints = saved(tmp_path / "sweep[lr=0.1]", [1, 2], keep=1, sharded=True)
    assert checkpoints.load({"n": 0}) == (2, {"n": 2})


@pytest.mark.slow
def test_a_program_that_just_ends_finishes_its_write_without_orbax(tmp_path):
    script = """
import atexit, resource, sys, threading, numpy as np, paramtree as pt
sys.modules["orbax"] = None
def learn():
    threading.main_thread().join()
    pt.Checkpoints(sys.argv[1]).save(2, {"n": 2})
resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
threading.Thread(target=learn).start()
atexit.register(pt.Checkpoints(sys.argv[1]).save, 3, {"n": 3})
pt.Checkpoints(sys.argv[1]).save(1, {"too big": np.ones(2**20)})
"""
    done = python("-c", script, tmp_path, check=False)
    assert done.returncode == 1
    assert f"Cannot save '{tmp_path}/step-00000001.safetensors'" in done.stderr
    assert pt.Checkpoints(tmp_path).load({"n": 0}) == (3, {"n": 3})
    assert sorted(os.listdir(tmp_path)) == names([2, 3], False)


@pytest.mark.slow
def test_a_program_that_just_ends_loses_no_sharded_step(tmp_path):
    script = """
import atexit, sys, threading, numpy as np, paramtree as pt
checkpoints = pt.Checkpoints(sys.argv[1], sharded=True)
def learn():
    threading.main_thread().join()
    checkpoints.save(2, {"n": 2})
threading.Thread(target=learn).start()
def at_exit():
    with checkpoints:
        checkpoints.save(3, {"n": 3})
atexit.register(at_exit)
checkpoints.save(1, {"n": 1, "w": np.ones(2**22)})
"""
    python("-c", script, tmp_path)
    assert sorted(os.listdir(tmp_path)) == names([1], True) + names([2, 3], False)
    assert [pt.Checkpoints(tmp_path).load(step=n)[1]["n"] for n in (1, 2, 3)] == [1, 2, 3]


def test_sharded_asks_for_its_extra_at_once(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "orbax.checkpoint", None)
    with raises(ImportError, '".[orbax]"'):
        pt.Checkpoints(tmp_path, sharded=True)


FIXTURE = ROOT / "tests" / "data" / "checkpoints1"
FIXTURE_METADATA = {"config": {"rate": 0.5, "ü": [None, True]}, "state": 2**100}


def fixture_run():
    return {"awkward": awkward(), "weak": jnp.asarray(0.5), **fixture_state()}


def test_the_steps_of_format_1_open():
    checkpoints = pt.Checkpoints(FIXTURE)
    assert checkpoints.steps == [100, 200]
    for step in checkpoints.steps:
        assert_same(checkpoints.load(fixture_run(), step=step)[1], fixture_run())
        assert pt.metadata(checkpoints.path(step)) == FIXTURE_METADATA
        assert checkpoints.load(step=step)[1]["weak"].weak_type
