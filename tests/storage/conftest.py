import pytest


@pytest.fixture(params=["tree.safetensors", "tree"])
def file(request, tmp_path):
    return tmp_path / request.param
