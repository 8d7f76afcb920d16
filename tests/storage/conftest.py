import os
import uuid

import pytest

from tests.storage import s3


@pytest.fixture(params=["tree.safetensors", "tree"])
def file(request, tmp_path):
    return tmp_path / request.param


@pytest.fixture(scope="session")
def _running_server():
    server = s3.Server()
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if "AWS_" in name or "FSSPEC_" in name]:
            patch.delenv(name)
        for name, value in server.environment().items():
            patch.setenv(name, value)
        yield server
    server.stop()


@pytest.fixture
def server(_running_server, monkeypatch):
    monkeypatch.setattr(_running_server, "before", lambda environ: None)
    _running_server.log.clear()
    return _running_server


@pytest.fixture
def bucket(server):
    """The URL of a new, empty bucket."""
    s3.files().mkdir(name := uuid.uuid4().hex)
    return f"s3://{name}"


@pytest.fixture
def folder(request):
    """For a run. A test's parameter says whether it is on a disk or in a bucket."""
    if request.param == "bucket":
        return request.getfixturevalue("bucket") + "/runs/first"
    return request.getfixturevalue("tmp_path")
