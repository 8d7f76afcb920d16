"""Files and runs at a URL. What a run does on a disk too is tested beside that."""

import io
import json
import signal
import subprocess
import sys
import threading
import traceback

import fsspec
import numpy as np
import pytest
import safetensors.numpy
from flax import serialization

import paramtree as pt
from paramtree._inspect.command import main
from tests.helpers import assert_same, in_two_processes, notices, python, raises, random_tree
from tests.storage import s3
from tests.storage.test_checkpoint_faults import LEARNER, PIPES
from tests.storage.test_checkpoints import listed, names, saved
from tests.storage.test_round_trip import awkward


@pytest.fixture(params=["s3", "memory"])
def root(request):
    yield request.getfixturevalue("bucket") if request.param == "s3" else "memory://top"
    fsspec.filesystem("memory").store.clear()


def put(url, data):
    fsspec.url_to_fs(url)[0].pipe_file(url, data)


def test_a_file_comes_back_and_is_a_plain_safetensors_file(root, monkeypatch):
    for name, size in (("_PIECE", 64), ("_BATCH", 200)):
        monkeypatch.setattr(f"paramtree._storage.bucket.{name}", size)
    url, tree = f"{root}/a b/[1]*.safetensors", {"awkward": awkward(), "net": random_tree()}
    pt.save(url, {"old": 1})
    pt.save(url, tree, metadata={"n": 1})
    assert_same(pt.load(url, like=tree), tree)
    assert_same(pt.load(url, scope="net", where="**/w"), random_tree().select("**/w"))
    assert pt.metadata(url) == {"n": 1}
    pt.save(url, random_tree())
    fs, path = fsspec.url_to_fs(url)
    assert_same(safetensors.numpy.load(fs.cat_file(path)), random_tree())
    assert listed(f"{root}/a b") == ["[1]*.safetensors"]


def test_other_peoples_files_and_folders_load(root):
    theirs = {name: np.arange(2**14 * n, dtype=np.float32) for n, name in enumerate("abc", 1)}
    shards = {"a": "m-1.safetensors", "b": "m-2.safetensors", "c": "m-1.safetensors"}
    for shard in set(shards.values()):
        part = {name: x for name, x in theirs.items() if shards[name] == shard}
        put(f"{root}/hf/{shard}", safetensors.numpy.save(part))
    put(f"{root}/hf/model.safetensors.index.json", json.dumps({"weight_map": shards}).encode())
    put(f"{root}/flax/flax_model.msgpack", serialization.to_bytes(theirs))
    np.savez(bundle := io.BytesIO(), **theirs)
    put(f"{root}/a.npz", bundle.getvalue())
    for name in ("hf/", "flax", "a.npz"):
        assert_same(pt.load(f"{root}/{name}"), theirs)


def test_a_run_and_the_command_work_at_any_url(root, capsys):
    assert saved(f"{root}//run/", range(3), keep=2).steps == [1, 2]
    assert main(["diff", f"{root}/run", f"{root}/run/{names([1], False)[0]}"]) == 1
    assert main(["show", f"{root}/run"]) == 0
    assert "Step 2:" in capsys.readouterr().out


def test_a_file_url_is_a_path(tmp_path):
    assert saved(f"file://{tmp_path}", [1], sharded=True).path() == tmp_path / "step-00000001"


def test_a_part_of_a_large_file_fetches_little_of_it(bucket, server):
    large = {f"replay/{n}": np.full(25_000_000, n, np.uint8) for n in range(4)}
    small = {f"params/{n}": np.full(1000, n, np.float32) for n in range(200)}
    pt.save(url := f"{bucket}/a.safetensors", large | small, metadata={"n": 1})
    server.log.clear()
    assert pt.metadata(url) == {"n": 1}
    assert sum(request.sent for request in server.log) < 200_000
    server.log.clear()
    assert_same(pt.load(url, scope="params").prefixed("params"), small)
    assert 800_000 < sum(request.sent for request in server.log) < 1_000_000
    assert len(server.log) < 20
    assert (np.asarray(pt.load(url, scope="replay/3", like=large["replay/0"])) == 3).all()


def test_a_save_among_many_steps_reads_only_the_new_one(bucket, server):
    checkpoints = pt.Checkpoints(bucket, keep_every=1)
    checkpoints.save(0, 0, score=1)
    data = s3.files().cat_file(checkpoints.path())
    s3.files().pipe({f"{bucket}/{name}": data for name in names(range(1, 40), False)})
    checkpoints.save(1000, 0, score=0)
    checkpoints.wait()
    server.log.clear()
    checkpoints.save(1001, 0, score=2)
    assert checkpoints.best == 1001
    assert {request.path.partition("step-")[2] for request in server.log} == {
        "",
        "00001001.safetensors",
    }
    assert len(server.log) < 12


def test_a_learner_that_is_killed_in_an_upload_ends_where_an_undisturbed_one_does(
    bucket, server, tmp_path
):
    def kill_in_the_fourth_upload(environ):
        if environ["REQUEST_METHOD"] == "PUT" and "00000004" in environ["PATH_INFO"]:
            environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"]) // 2)
            first.kill()
            return 400, "IncompleteBody"

    first, second = (subprocess.Popen([sys.executable, "-c", LEARNER, ""], **PIPES) for _ in "ab")
    try:
        server.before = kill_in_the_fourth_upload
        first.communicate(f"{bucket} 6 fine\n")
        server.before = lambda environ: None
        assert (first.returncode, listed(bucket)) == (-signal.SIGKILL, names([2, 3], False))
        resumed_from, _ = second.communicate(f"{bucket} 6 fine\n{tmp_path} 6 fine\n")
    finally:
        for learner in (first, second):
            learner.kill()
            learner.wait()
    assert resumed_from.split()[:3] == ["3"] * 3
    assert_same(pt.load(bucket), pt.load(tmp_path))
    assert pt.load(bucket, "", scope="cursor") == "123456"


def test_a_follower_in_another_process_sees_each_new_step_and_the_end_of_a_program(bucket):
    script = """
import atexit, sys, paramtree as pt
checkpoints = pt.Checkpoints(sys.argv[1], keep=None)
atexit.register(checkpoints.save, 5, {"n": 5})
for n in range(1, 4):
    checkpoints.save(n, {"n": n})
    input()
checkpoints.save(4, {"n": 4})
"""
    follower = pt.Checkpoints(bucket)
    command = [sys.executable, "-c", script, bucket]
    with subprocess.Popen(command, stderr=subprocess.PIPE, **PIPES) as learner:
        for n in range(1, 4):
            assert follower.load({"n": 0}, min_step=n, timeout=60) == (n, {"n": n})
            print(file=learner.stdin, flush=True)
        assert "The driver stops with the main thread" in learner.stderr.read()
    assert follower.steps == [1, 2, 3, 4]


def test_two_processes_write_one_object_and_resume_from_it(bucket, server):
    code = """
placement = pt.sharding.Placement(jax.devices(), {"**": pt.sharding.split(0)})
tree = pt.sharding.place({"w": np.arange(16.0)}, placement)
pt.save(sys.argv[3] + "/a.safetensors", tree)
with pt.Checkpoints(sys.argv[3] + "/run") as checkpoints:
    checkpoints.save(1, tree, score=tree["w"].sum())
    assert not pt.diff(checkpoints.load(like=tree)[1], tree) and checkpoints.best == 1
    try:
        checkpoints.save(2, tree, score=rank)
    except pt.ArgumentError as error:
        assert "different scores" in str(error)
"""
    in_two_processes(code, bucket)
    assert [request.method for request in server.log].count("PUT") == 3  # One made the bucket.
    assert pt.load(f"{bucket}/a.safetensors")["w"].tolist() == list(range(16))


def test_a_reader_that_a_save_overtakes_starts_again_and_mixes_nothing(bucket, server):
    def version(n):
        return safetensors.numpy.save({name: np.full(2**13, n, np.float32) for name in "ab"})

    def replace_after_the_header(environ):
        if environ.get("HTTP_RANGE", "bytes=0").partition("-")[0] != "bytes=0" and turns:
            put(url, version(turns.pop()))

    put(url := f"{bucket}/a.safetensors", version(0))
    server.before, turns = replace_after_the_header, [2, 1]
    assert_same(pt.load(url), safetensors.numpy.load(version(2)))
    assert not turns
    turns = list(range(100))
    with raises(pt.FileAccessError, "20 times", "keep="):
        pt.load(url)


# What goes wrong with a server is named, and is never damage.


def refuse(status, code, only):
    return lambda environ: only(environ) and (status, code)


@pytest.mark.parametrize(
    ("status", "code", "phrase"),
    [(403, "AccessDenied", "rights"), (500, "InternalError", "Internal")],
)
def test_a_refused_read_passes_over_no_step_and_removes_none(
    bucket, server, caplog, status, code, phrase
):
    with pt.Checkpoints(bucket, keep=2) as checkpoints:
        checkpoints.save(1, 1, score=0)
        checkpoints.save(2, 2, score=1)
    server.before = refuse(status, code, lambda environ: "00000002" in environ["PATH_INFO"])
    restarted = pt.Checkpoints(bucket, keep=1)
    for call in (restarted.load, lambda: restarted.best, lambda: restarted.remove(2)):
        with raises(pt.FileAccessError, "step-00000002", phrase):
            call()
    assert not notices(caplog)
    restarted.save(3, 3)
    assert 2 in restarted.steps


def test_a_listed_step_that_the_server_denies_once_stays(bucket, server):
    with pt.Checkpoints(bucket) as checkpoints:
        checkpoints.save(1, 1, score=1)
        checkpoints.save(2, 2, score=0)
    restarted = pt.Checkpoints(bucket, keep=1)
    server.before = refuse(404, "NoSuchKey", lambda environ: "00000001" in environ["PATH_INFO"])
    with raises(FileNotFoundError, "step-00000001"):
        print(restarted.best)
    server.before = lambda environ: None
    restarted.save(3, 3)
    assert restarted.steps == [1, 3]


def test_a_failed_upload_leaves_the_old_object_and_every_step(bucket, server):
    pt.save(url := f"{bucket}/a.safetensors", 1)
    checkpoints = saved(f"{bucket}/run", [1], keep=1)
    server.before = refuse(403, "AccessDenied", lambda environ: environ["REQUEST_METHOD"] == "PUT")
    with raises(pt.FileAccessError, "Cannot save", url, "AccessDenied"):
        pt.save(url, 2)
    with raises(pt.FileAccessError, "Cannot save", "step-00000002"):
        checkpoints.save(2, {"n": 2})
    assert (pt.load(url, like=0), checkpoints.steps) == (1, [1])


def test_a_failed_upload_to_a_store_that_writes_in_place_leaves_the_old_file(monkeypatch):
    def half(fs, local, path, **_):
        fs.pipe_file(path, b"half")
        raise OSError("no space")

    pt.save(url := "memory://failing/a.safetensors", 1)
    monkeypatch.setattr(type(fsspec.filesystem("memory")), "put_file", half)
    with raises(pt.FileAccessError, "no space"):
        pt.save(url, 2)
    assert (pt.load(url, like=0), listed("memory://failing")) == (1, ["a.safetensors"])


def test_a_server_that_goes_away_in_a_read_is_no_damage(bucket, server, caplog, monkeypatch):
    monkeypatch.setattr(type(s3.files()), "retries", 1)
    checkpoints, stop = saved(bucket, [1, 2]), threading.Thread(target=server.stop)

    def go_away(environ):
        if environ.get("HTTP_RANGE", "").startswith("bytes=0"):
            stop.start()
            stop.join()

    server.before = go_away
    try:
        for call in (checkpoints.load, lambda: checkpoints.save(3, {})):
            with raises(pt.FileAccessError, bucket, "connect"):
                call()
    finally:
        server.before = lambda environ: None
        server.start()
    assert not notices(caplog)
    assert checkpoints.load()[0] == 2


def test_a_missing_bucket_is_not_an_empty_run(bucket):
    url = "s3://absent/run/a.safetensors"
    for call in (pt.load, lambda url: pt.save(url, 1), lambda url: pt.Checkpoints(url).steps):
        with raises(pt.FileAccessError, url, "bucket does not exist") as caught:
            call(url)
        assert not isinstance(caught.value, FileNotFoundError)
    pt.save(f"{bucket}/model.safetensors", 1)
    with raises(FileNotFoundError, "did you mean 'model.safetensors'"):
        pt.load(f"{bucket}/modle.safetensors")


def test_directories_are_refused_with_what_works(bucket, tmp_path, caplog):
    with raises(ValueError, "Orbax directory", ".safetensors"):
        pt.save(f"{bucket}/model", 1)
    checkpoints = saved(bucket, [1])
    s3.files().put(str(saved(tmp_path, [2], sharded=True).path()), f"{bucket}/", recursive=True)
    with raises(ValueError, "step-00000002", "copy the directory"):
        checkpoints.load()
    assert saved(bucket, [3], keep=1).steps == [2, 3]


@pytest.mark.parametrize(
    "url", ["s3://key:hun/ter2@bucket/a", "memory://a.safetensors?token=ter2", "memory:/u:ter2@a"]
)
def test_no_message_shows_a_credential_in_a_url(url, server):
    with raises(ValueError, "fsspec.config") as caught:
        pt.Checkpoints(url)
    assert "ter2" not in str(caught.value)


def test_no_message_shows_a_credential_that_a_driver_gives(monkeypatch):
    secret = "hunter" + "2"

    def fail(*_, **__):
        raise OSError(f"no answer from memory://me:{secret}@a/b?signature={secret}")

    monkeypatch.setattr(type(fsspec.filesystem("memory")), "info", fail)
    with raises(pt.FileAccessError, "no answer from memory://a/b") as caught:
        pt.load("memory://a/b")
    assert secret not in "".join(traceback.format_exception(caught.value))


def test_a_missing_extra_or_driver_is_named(server):
    script = """
import sys, paramtree as pt
for module, phrase in (("s3fs", "Install s3fs"), ("fsspec", '".[fsspec]"')):
    sys.modules[module] = None
    try:
        pt.Checkpoints("s3://bucket/run")
    except pt.MissingExtraError as error:
        print(phrase in str(error))
"""
    assert python("-c", script).stdout.split() == ["True", "True"]
    with raises(ValueError, "Protocol not known"):
        pt.load("nothing://a")
    with raises(ValueError, "chain no other"):
        pt.load("simplecache::memory://a")
