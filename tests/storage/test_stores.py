"""One behaviour at every URL, whatever its driver does. S3 has more tests of its own."""

import io
import json
import uuid

import numpy as np
import pytest
from fsspec.registry import _registry
from safetensors.numpy import save as to_bytes

import paramtree as pt
from tests.helpers import assert_same, notices, raises
from tests.storage import stores
from tests.storage.test_checkpoints import listed, names, saved

MIB = 2**20


@pytest.fixture
def serve(monkeypatch):
    """From a stand-in to its driver and the URL of its empty bucket."""

    def register(kind, **members):
        driver = type(kind.__name__, (kind,), {"protocol": "fake", "objects": {}, **members})
        monkeypatch.setitem(_registry, "fake", driver)
        return driver, f"fake://{kind.root}"

    return register


@pytest.fixture
def web(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    server = stores.Web()
    server.put("/m.safetensors", to_bytes(version(1)))
    yield server
    server.stop()


def version(n):
    return {name: np.full(2**14, n, np.float32) for name in "ab"}


each_fake = pytest.mark.parametrize("kind", [stores.Gcs, stores.Azure, stores.Hub])


@pytest.mark.parametrize("kind", [stores.Gcs, stores.Azure, stores.Hub, None])
@pytest.mark.parametrize("name", ["run", "sizes=[64,64]", "lr=3*1e-4/a b"])
def test_a_new_bucket_takes_a_run_and_an_export_under_any_name(serve, kind, name):
    url = f"{serve(kind)[1] if kind else f'memory://{uuid.uuid4().hex}'}/{name}"
    assert pt.Checkpoints(url).steps == []
    assert saved(url, [1, 2, 2, 3], keep=2).load({"n": 0}) == (3, {"n": 3})
    assert listed(url) == names([2, 3], False)
    for n in (1, 2):
        pt.save(f"{url}/out/model.safetensors.index.json", version(n), max_shard_bytes=1)
    assert_same(pt.load(f"{url}/out"), version(2))
    assert len(listed(f"{url}/out")) == 2 + 1
    with raises(FileNotFoundError, "did you mean 'out'"):
        pt.load(f"{url}/outt")


def test_a_name_that_a_driver_would_cut_short_is_refused(serve, web):
    for url in (serve(stores.Azure)[1], web.url):
        with raises(ValueError, "at the '#'"):
            pt.Checkpoints(f"{url}/run#1")
    assert saved(f"{serve(stores.Gcs)[1]}/run#1", [1]).steps == [1]


@each_fake
def test_a_missing_bucket_is_no_empty_run_and_no_missing_file(serve, kind):
    url = f"{serve(kind)[1]}-other"
    said = {stores.Gcs: "b/bucket-other/o", stores.Azure: "No such container"}
    for call in (
        lambda: pt.Checkpoints(f"{url}/run").steps,
        lambda: pt.load(url),
        lambda: pt.load(f"{url}/a.safetensors"),
        lambda: pt.save(f"{url}/a.safetensors", 1),
    ):
        with raises(pt.FileAccessError, url, said.get(kind, "repository not found")) as caught:
            call()
        assert not isinstance(caught.value, FileNotFoundError)


def test_refused_rights_are_named_whatever_the_drivers_exception(serve):
    def forbidden(fs, path, **_):
        raise OSError(f"Forbidden: b/{path}")

    with raises(pt.FileAccessError, "Forbidden", "rights"):
        pt.Checkpoints(f"{serve(stores.Gcs, ls=forbidden)[1]}/run").load()


def test_a_failed_save_to_a_bucket_that_writes_in_place_leaves_the_old_object(serve):
    driver, url = serve(stores.Gcs)
    pt.save(f"{url}/a.safetensors", 1)
    driver.breaks = ConnectionError("the stream broke")
    for name in ("a.safetensors", "b.safetensors"):
        with raises(pt.FileAccessError, name, "the stream broke"):
            pt.save(f"{url}/{name}", 2)
    assert (pt.load(f"{url}/a.safetensors", like=0), listed(url)) == (1, ["a.safetensors"])


def test_the_next_step_clears_what_a_killed_upload_has_left(serve):
    driver, url = serve(stores.Gcs, breaks=ConnectionError(), rm_file=lambda *_: None)
    with raises(pt.FileAccessError):
        saved(url, [1])
    assert (len(listed(url)), pt.Checkpoints(url).steps) == (1, [])
    del driver.breaks, driver.rm_file
    saved(url, [2])
    assert listed(url) == names([2], False)


def test_a_driver_that_cannot_write_says_so(serve, web):
    def cannot(*_, **__):
        raise NotImplementedError

    with raises(pt.FileAccessError, "driver cannot"):
        pt.save(f"{serve(stores.Bucket, put_file=cannot)[1]}/a.safetensors", 1)
    for call in (lambda url: pt.save(url, 1), lambda url: saved(url, [1])):
        with raises(pt.FileAccessError, "only read"):
            call(f"{web.url}/new.safetensors")
    assert not web.log


@each_fake
def test_damage_that_a_load_of_the_file_has_found_counts_in_the_run(serve, kind):
    driver, url = serve(kind)
    with pt.Checkpoints(url) as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, 1.0, score=step)
    path = checkpoints.path(2).removeprefix("fake://")
    driver.store(path, driver.objects[path][0][:-1] + b"x")
    with raises(ValueError, "checksum"):
        pt.load(checkpoints.path(2))
    assert checkpoints.best == 1


def test_requests_for_metadata_grow_with_neither_the_size_nor_the_shards(serve, monkeypatch):
    monkeypatch.setattr("paramtree._storage.bucket._BATCH", 100)
    hub, url = serve(stores.Hub)
    counts = set()
    for n in (2, 40):
        tree = {f"w{i}": np.ones(100, np.float32) for i in range(n)} | {"n": list(range(n))}
        pt.save(f"{url}/model.safetensors.index.json", tree, max_shard_bytes=800)
        hub.api_calls = 0
        assert pt.load(url, like=tree | {"n": [None] * n})["n"] == list(range(n))
        counts.add(hub.api_calls)
    assert len(counts) == 1
    assert 0 < max(counts) < 20


@pytest.mark.parametrize("name", ["a.safetensors", "a.npz"])
def test_nothing_is_read_ahead(serve, name):
    hub, url = serve(stores.Hub)
    tensors = {f"l{i}.w": np.zeros(MIB, np.float32) for i in range(4)}
    tensors |= {f"l{i}.b": np.full(MIB // 16, i, np.float32) for i in range(4)}
    np.savez(bundle := io.BytesIO(), **dict(sorted(tensors.items())))
    data = bundle.getvalue() if name == "a.npz" else to_bytes(tensors, {"pad": " " * (MIB // 4)})
    hub.store(f"org/model/{name}", data)
    assert pt.load(f"{url}/{name}", where="*/b")["l3/b"].min() == 3
    assert MIB < hub.fetched < 1.3 * MIB


def test_a_follower_sees_a_new_step_through_a_driver_that_remembers(serve):
    url = serve(stores.Hub)[1]
    follower = pt.Checkpoints(url)
    for step in (1, 2):
        saved(url, [step])
        assert follower.load({"n": 0}) == (step, {"n": step})


# A web server.


@pytest.mark.parametrize("status", [401, 403, 429, 500, 503])
def test_refused_rights_and_a_failing_server_are_no_missing_file(web, status, caplog):
    web.before = lambda *_: status
    for call in (pt.load, lambda url: pt.Checkpoints(url).steps):
        with raises(pt.FileAccessError, str(status)) as caught:
            call(f"{web.url}/m.safetensors")
        assert not isinstance(caught.value, FileNotFoundError)
    assert not notices(caplog)


def test_a_file_is_missing_only_where_the_server_says_so(web):
    web.before = lambda method, path, start: 403 * (path in ("", "/"))
    with raises(FileNotFoundError, "no such file"):
        pt.load(f"{web.url}/other.safetensors")
    failures = [503, 503]
    web.before = lambda *_: failures and failures.pop()
    with raises(pt.FileAccessError, "503"):
        pt.load(f"{web.url}/m.safetensors")
    web.stop()
    with raises(pt.FileAccessError, "connect") as caught:
        pt.load(f"{web.url}/m.safetensors")
    assert not isinstance(caught.value, FileNotFoundError)


def test_a_web_page_is_no_damaged_file(web):
    web.put("/model", b'<a href="m.safetensors">m</a>')
    with raises(pt.FileAccessError, "web page", "Name a file"):
        pt.load(f"{web.url}/model")


def test_a_run_is_read_where_the_server_lists_it_and_is_never_empty(web, tmp_path):
    run = pt.Checkpoints(f"{web.url}/run")
    with raises(pt.FileAccessError, "no page of links"):
        print(run.steps)
    (name,) = names([1], False)
    web.put("/run", f'<a href="{name}">1</a>'.encode())
    for score in (1, 2):
        pt.Checkpoints(tmp_path).save(1, {"n": 1}, score=score)
        web.put(f"/run/{name}", (tmp_path / name).read_bytes())
        assert (run.scores, run.load({"n": 0})) == ({1: score}, (1, {"n": 1}))


@pytest.mark.parametrize("without", [None, "Last-Modified", "Content-Length", "Range"])
def test_a_file_that_is_replaced_in_a_load_is_not_mixed(web, monkeypatch, without):
    def replace(method, path, start):
        if method == "GET" and next(requests) == 2:
            web.put(path, to_bytes(version(2)))

    monkeypatch.setattr("paramtree._storage.bucket._BATCH", 2**16)
    requests, web.without, web.before = iter(range(100)), {without}, replace
    loaded = pt.load(f"{web.url}/m.safetensors")
    assert_same(loaded, version(2 if without is None else float(loaded["a"][0])))


def test_shards_that_are_replaced_under_their_names_are_not_mixed(web):
    def publish(n):
        for name, x in version(n).items():
            web.put(f"/pkg@1.0/{name}.safetensors", to_bytes({name: x}))

    def replace(method, path, start):
        if path.endswith("b.safetensors") and start and turns:
            publish(turns.pop())

    publish(1)
    index = {"weight_map": {name: f"{name}.safetensors" for name in "ab"}}
    web.put("/pkg@1.0/m.safetensors.index.json", json.dumps(index).encode())
    web.before, turns = replace, [2]
    assert_same(pt.load(f"{web.url}/pkg@1.0/m.safetensors.index.json"), version(2))


@pytest.mark.parametrize("size", [4, 2**14])
def test_parts_of_a_file_load_from_a_server_without_ranges(web, size):
    tensors = {name: np.full(size, n, np.float32) for n, name in enumerate("abc")}
    web.put("/m.safetensors", to_bytes(tensors))
    web.without = {"Range"}
    loaded = pt.load(f"{web.url}/m.safetensors", where=["a", "c"])
    assert_same(loaded, {name: tensors[name] for name in "ac"})
