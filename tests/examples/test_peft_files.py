import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from peft_files import read_peft
from safetensors.numpy import save_file

import paramtree as pt
from tests.helpers import assert_close, reference


@pytest.fixture(autouse=True)
def _in_a_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_adapter(config, tensors):
    save_file({name: np.float32(x) for name, x in tensors.items()}, "adapter_model.safetensors")
    Path("adapter_config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("name", ["plain", "rslora", "patterns", "both"])
def test_the_reader_changes_each_weight_as_peft_does(name):
    recorded = reference("peft_adapters")["adapters"][name]
    save_adapter(recorded["config"], recorded["tensors"])
    changes = {
        m.replace(".", "/") + "/kernel": np.float32(x).T for m, x in recorded["changes"].items()
    }
    zeros = pt.map(jnp.zeros_like, pt.Params(changes))
    assert_close(pt.lowrank.merge(zeros, read_peft(".")), changes)


@pytest.mark.parametrize(
    ("settings", "more"),
    [
        ({"init_lora_weights": "pissa"}, {}),
        ({}, {"base_model.model.fc.lora_magnitude_vector": [1]}),
    ],
)
def test_the_reader_refuses_what_is_no_plain_lora(settings, more):
    recorded = reference("peft_adapters")["adapters"]["plain"]
    save_adapter(recorded["config"] | settings, recorded["tensors"] | more)
    with pytest.raises(ValueError, match="in PEFT"):
        read_peft(".")
