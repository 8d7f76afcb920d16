"""Random changes between two runs. NumPy, with a count for each leaf, says what must come out."""

from dataclasses import dataclass

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

import paramtree as pt
from paramtree.sharding import Placement, fsdp
from tests.helpers import ROOT, assert_close, by_path
from tests.train.runs import gradient

PATHS = ["a/w", "a/b", "mu/w", "w", "count"]
SHAPES = [(4,), (2, 4)]
KINDS = {
    "adam": lambda tunable: pt.optim.adam(0.1, 0.5, 0.75, tunable=tunable),
    "aged": lambda tunable: pt.optim.adam(0.1, 0.5, 0.75, resettable=True, tunable=tunable),
    "momentum": lambda tunable: pt.optim.sgd(0.1, 0.5, tunable=tunable),
    "velocity": lambda tunable: pt.optim.sgd(0.1, 0.5, lr_in_velocity=True, tunable=tunable),
    "frozen": lambda tunable: None,
}


@dataclass
class Leaf:
    value: np.ndarray
    family: str = "frozen"
    age: int = 0
    first: np.ndarray | float = 0.0
    second: np.ndarray | float = 0.0

    def step(self, g):
        self.age += 1
        if self.family == "adam":
            self.first, self.second = (self.first + g) / 2, (3 * self.second + g**2) / 4
            mean, square = self.first / (1 - 0.5**self.age), self.second / (1 - 0.75**self.age)
            self.value = self.value - 0.1 * mean / (np.sqrt(square) + 1e-8)
        elif self.family != "frozen":
            self.first = self.first / 2 + g
            self.value = self.value - 0.1 * self.first


def changed(rng, leaves):
    """Some leaves go, come or take another shape."""
    new = {}
    for path in PATHS:
        if path in leaves and rng.random() < 0.75:
            new[path] = leaves[path]
        elif path == "w" or rng.random() < 0.6:
            shape = SHAPES[rng.integers(2)]
            is_same = path in leaves and leaves[path].value.shape == shape
            new[path] = leaves[path] if is_same else Leaf(rng.normal(size=shape))
    return new


def random_rules(rng, paths):
    parts = np.array_split(rng.permutation(paths), rng.integers(1, min(3, len(paths)) + 1))
    kinds = rng.choice(list(KINDS), len(parts), p=[0.45, 0.3, 0.1, 0.05, 0.1])
    kinds[0] = "adam" if kinds[0] == "frozen" else kinds[0]
    return {tuple(map(str, part)): str(kind) for part, kind in zip(parts, kinds, strict=True)}


def under(rules, leaves):
    """The leaves as they start under `rules`, and whether any of a plain Adam differ in age."""
    new, is_inexact = {}, False
    for paths, kind in rules.items():
        family = "adam" if kind == "aged" else kind
        for path in paths:
            leaf = leaves[path]
            new[path] = leaf if leaf.family == family else Leaf(leaf.value, family)
        ages = {new[path].age if new[path] is leaves[path] else None for path in paths}
        is_inexact |= kind == "adam" and len(ages) > 1
    return new, is_inexact


def as_params(rng, leaves):
    params = pt.Params({path: leaf.value for path, leaf in leaves.items()})
    params = [params, pt.pack(params, max_size=4), params.to_nested()][rng.integers(3)]
    if (n := rng.choice([1, 1, 2, 4])) == 1:
        return params
    placement = Placement(Mesh(jax.devices()[-n:], "data"), {"**": fsdp(min_size=8)})
    return pt.sharding.place(params, placement)


def through(rng, state, folder):
    if (name := rng.choice(["", "", "run.safetensors", "run"])) == "":
        return state
    pt.save(folder / name, state)
    return pt.load(folder / name)


def carry_on(rng, state, leaves, folder, runs):
    """Some runs of two steps, each with other leaves, rules, packing and devices."""
    done = 0
    while done < runs:
        candidates = changed(rng, leaves)
        rules = random_rules(rng, list(candidates))
        candidates, is_inexact = under(rules, candidates)
        opt = pt.Optimizer({k: KINDS[kind](rng.random() < 0.3) for k, kind in rules.items()})
        params, carry = as_params(rng, candidates), state and through(rng, state, folder)
        if is_inexact:
            with pytest.raises(pt.ArgumentError, match="keep_count=True"):
                opt.init(params, carry=carry)
            continue
        state, leaves, done = opt.init(params, carry=carry), candidates, done + 1
        for i in (2 * done, 2 * done + 1):
            grads = gradient({path: leaf.value for path, leaf in leaves.items()}, i)
            state = opt.step(state, grads, donate=True)
            for path, leaf in leaves.items():
                leaf.step(grads[path])
        assert_close(by_path(state.params), pt.Params({p: x.value for p, x in leaves.items()}))
        assert state.step == 2 * done


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_each_carry_is_exact_or_raises(seed, tmp_path):
    carry_on(np.random.default_rng(seed), None, {}, tmp_path, 4)


@pytest.mark.parametrize("name", ["training.safetensors", "training"])
def test_a_run_goes_on_from_a_file_of_format_1(name, tmp_path):
    """It has taken no step, so its moments are zero."""
    saved = pt.load(ROOT / "tests" / "data" / "format1" / name).scope("state")
    saved = saved.rename(lambda path: path.replace("/a", "/w").replace("/b", "/count"))
    leaves = {"w": Leaf(np.ones(2), "adam"), "count": Leaf(np.ones(2), "momentum")}
    carry_on(np.random.default_rng(len(name)), saved, leaves, tmp_path, 1)
