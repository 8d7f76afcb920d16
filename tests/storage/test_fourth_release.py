"""What files and pickles hold since version 0.4.0, as that version wrote it."""

import dataclasses
import json
import pickle
import shutil

import jax
import numpy as np
import pytest

import paramtree as pt
from tests.helpers import ROOT, assert_same, raises

pytestmark = pytest.mark.core

FIXTURE = ROOT / "tests" / "data" / "run4"
INDEX = "shards/model.safetensors.index.json"
MODEL = {"a": np.arange(8, dtype=np.float32), "b": np.arange(8, dtype=np.int32), "name": "tiny"}
FACTORS = {"w/a": np.float32([[[1], [2]], [[3], [4]]]), "w/b": np.float32([[[1, 10]], [[2, 20]]])}
OPT = pt.Optimizer(pt.optim.sgd(0.5, 0.5))


@dataclasses.dataclass
class League:
    ratings: dict = dataclasses.field(default_factory=dict)
    pair: tuple | list = dataclasses.field(default_factory=lambda: [0, 0])
    seed: int = 0


@dataclasses.dataclass
class Ladder(League):
    pass


LEAGUE = League({"z": 1.0, "a": 2.0}, (3, 4), 2**63 + 5)


def population():
    """Two packed adapters, after one step whose gradient is their value."""
    pool = pt.pack(pt.Params(FACTORS), batch_ndim=1)
    return jax.vmap(lambda member: OPT.step(OPT.init(member), member))(pool)


def like(**changes):
    zeros = pt.map(lambda x: 0 * x, population())
    league = League({"a": 0.0, "z": 0.0})
    tree = {"members": zeros, "league": league, "queue": [], "weight": 0.0, "metric": 0.0}
    return tree | changes


def write(folder):
    """How the fixture was made. The metric diverges first, and then the weight."""
    for step, weight, metric in (1, 1.0, 1.0), (2, 1.0, np.nan), (3, np.inf, np.nan):
        tree = like(members=population(), league=LEAGUE, weight=weight, metric=metric)
        pt.Checkpoints(folder / "run", sharded=step == 2).save(step, tree)
    pt.save(folder / INDEX, MODEL, max_shard_bytes=40, metadata={"rank": 1})
    with pytest.raises(pt.OutOfRangeError) as caught:
        pt.take(population(), 2)
    names = pt.take, pt.put, pt.lowrank.init, pt.lowrank.merge, pt.lowrank.adapt, pt.Optimizer
    (folder / "objects.pickle").write_bytes(pickle.dumps((population(), caught.value, names)))


@pytest.fixture(params=["released", "new"])
def folder(request, tmp_path):
    if request.param == "new":
        write(tmp_path)
        return tmp_path
    return shutil.copytree(FIXTURE, tmp_path / "copy")


def assert_goes_on(members):
    """Each factor was halved. A step without a gradient then takes it to a quarter."""
    member = pt.take(members, 1)
    stepped = OPT.step(member, pt.map(lambda x: 0 * x, member.params))
    merged = pt.lowrank.merge({"w": np.zeros((2, 2), np.float32)}, stepped.params, scale=16)
    assert merged["w"].tolist() == [[6, 60], [8, 80]]


@pytest.mark.parametrize("step", [1, 2])
def test_a_population_and_the_forms_of_containers_come_back(folder, step):
    _, tree = pt.Checkpoints(folder / "run").load(like(), step=step)
    assert_goes_on(tree["members"])
    assert tree["league"] == LEAGUE
    assert list(tree["league"].ratings) == ["z", "a"]


@pytest.mark.parametrize("step", [1, 2])
def test_a_class_and_an_empty_list_are_still_known_by_what_was_saved(folder, step):
    path = pt.Checkpoints(folder / "run").path(step)
    with raises(ValueError, "League", "Ladder"):
        pt.load(path, like(league=Ladder({"a": 0.0, "z": 0.0})))
    with raises(ValueError, "queue"):
        pt.load(path, like(queue=None))


def test_each_leaf_keeps_its_last_finite_step(folder):
    run = pt.Checkpoints(folder / "run", keep=1)
    run.save(4, like(weight=np.inf, metric=np.nan))
    assert run.steps == [1, 2, 4]
    run.save(5, like(weight=np.inf))
    assert run.steps == [2, 5]


def test_shards_come_back_and_a_new_save_replaces_them(folder):
    index = folder / INDEX
    shards = {
        index.with_name(name) for name in json.loads(index.read_text())["weight_map"].values()
    }
    assert len(shards) == 2
    assert_same(pt.load(index, like=MODEL | {"name": ""}), MODEL)
    assert pt.load(index, like=MODEL | {"name": ""})["name"] == "tiny"
    assert pt.metadata(index.parent) == {"rank": 1}
    pt.save(index, MODEL)
    assert not any(shard.exists() for shard in shards)


def test_the_pickled_population_error_and_names_go_on_working(folder):
    members, error, names = pickle.loads((folder / "objects.pickle").read_bytes())
    assert_goes_on(members)
    assert type(error) is pt.OutOfRangeError
    lowrank = pt.lowrank
    assert names == (pt.take, pt.put, lowrank.init, lowrank.merge, lowrank.adapt, pt.Optimizer)
