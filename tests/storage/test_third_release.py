"""What files and pickles hold since version 0.3.0, as that version wrote it."""

import dataclasses
import enum
import json
import pickle
import shutil

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy

import paramtree as pt
from tests.helpers import ROOT, assert_same, raises

pytestmark = pytest.mark.core

FIXTURE = ROOT / "tests" / "data" / "run3"
NOISE = np.random.default_rng(0).integers(0, 256, 2**13, np.uint8)  # It does not compress.
# A schedule without momentum names no parameter, so the rule's state has a label.
OPT = pt.Optimizer(pt.optim.sgd(optax.linear_schedule(0.5, 0.25, 1)), loss_scale=True)
STEP = OPT.minimize(lambda p, x: jnp.sum(p["fc/w"] * x), scope=False)
RULES = {"fc/{n}": ("layer.{n}", "(a b) -> (b a)")}


class Phase(enum.Enum):
    WARM_UP = 1
    DECAY = 2


class Parts(enum.Flag):
    ACTOR = 1
    CRITIC = 2


@dataclasses.dataclass
class Progress:
    cursor: str = ""
    digest: bytes = b""
    phase: Phase = Phase.WARM_UP
    parts: Parts = Parts.ACTOR
    stopped: int | None = 0
    frames: int = 0


PROGRESS = Progress("shard-ü", b"\x00\xff", Phase.DECAY, Parts.ACTOR | Parts.CRITIC, None, 2**40)


def first_state():
    return OPT.init(pt.pack({"fc": {"w": np.float32([1, 2, 3, 4, 5, 6])}}))


def like():
    return {"state": first_state(), "progress": Progress(), "replay": [NOISE * 0, 0.0]}


def write(folder):
    """How the fixture was made. Each step stays for another reason."""
    state = STEP(STEP(first_state(), jnp.inf)[0], 1.0)[0]
    for step, score, last in (100, 0.1, 1.0), (110, 0.9, 1.0), (120, 0.2, 1.0), (130, None, np.nan):
        with pt.Checkpoints(folder / "run", keep_every=100, sharded=step in (110, 130)) as run:
            tree = {"state": state, "progress": PROGRESS, "replay": [NOISE, last]}
            run.save(step, tree, score=score)
    objects = state, pt.Conversion(RULES, ignore="unused", a=2)
    (folder / "objects.pickle").write_bytes(pickle.dumps(objects))


@pytest.fixture(params=["released", "new"])
def folder(request, tmp_path):
    if request.param == "new":
        write(tmp_path)
        return tmp_path
    return shutil.copytree(FIXTURE, tmp_path / "copy")


def assert_goes_on(state):
    """One step was dropped, and one had the rate 0.5. The next has 0.25."""
    assert (state.step, state.opt_state.loss_scale.value) == (2, 2**15)
    assert STEP(state, 1.0)[0].params["fc/w"].tolist() == [n + 0.25 for n in range(6)]


def test_values_and_the_loss_scale_come_back_from_both_formats(folder):
    for step in (100, 110):
        _, tree = pt.Checkpoints(folder / "run").load(like(), step=step)
        assert tree["progress"] == PROGRESS
        assert_same(tree["replay"], [NOISE, 1.0])
        assert_goes_on(tree["state"])


def test_a_rule_and_a_list_are_still_known_by_what_was_saved(folder):
    other = OPT.init({"head": {"w": np.zeros(6, np.float32)}}).opt_state
    for step in map(pt.Checkpoints(folder / "run").path, (100, 110)):
        with raises(ValueError, "fc/w"):
            pt.load(step, other, scope="state/opt_state")
        with raises(ValueError, "replay"):
            pt.load(step, like() | {"replay": [NOISE, 0.0, "more"]})


def test_the_milestone_the_best_and_the_last_good_step_stay(folder):
    with pt.Checkpoints(folder / "run", keep=1) as run:
        assert (run.steps, run.best) == ([100, 110, 120, 130], 110)
        run.save(140, {"w": np.nan})
        assert run.steps == [100, 110, 120, 140]
        run.save(150, {"w": 1.0}, score=1.0)
        assert run.steps == [100, 150]


@pytest.mark.parametrize("name", ["step-00000100.safetensors", "step-00000110"])
def test_the_stored_checksums_find_a_flipped_bit(folder, name):
    step, mark = folder / "run" / name, NOISE[4000:4016].tobytes()
    for file in filter(lambda path: path.is_file(), [step, *step.rglob("*")]):
        file.write_bytes(file.read_bytes().replace(mark, bytes([mark[0] ^ 1]) + mark[1:]))
    with raises(ValueError, "replay", "checksum"):
        pt.load(step, like())


def test_the_pickled_state_and_conversion_go_on_working(folder):
    state, table = pickle.loads((folder / "objects.pickle").read_bytes())
    assert_goes_on(state)
    theirs = {"layer/w": np.float32([0, 1, 2, 3, 4, 5]), "unused": 0.0}
    pt.save(file := folder / "theirs.safetensors", theirs)
    assert pt.load(file, state.params, via=table)["fc/w"].tolist() == [0, 3, 1, 4, 2, 5]


def test_empty_containers_that_this_release_did_not_record_come_from_like(tmp_path):
    leaves = {"0/w": {"shape": [], "tags": [], "dtype": "float64"}}
    manifest = {"version": 1, "leaves": leaves, "values": {}, "lengths": {"": 3}}
    file = tmp_path / "a.safetensors"
    safetensors.numpy.save_file({"0/w": np.array(2.0)}, file, {"paramtree": json.dumps(manifest)})
    assert pt.load(file, like=({"w": 0.0}, {}, {"a": {}})) == ({"w": 2.0}, {}, {"a": {}})
    with raises(ValueError, "3  like an empty dict"):
        pt.load(file, like=({"w": 0.0}, {}, {}, {}))
