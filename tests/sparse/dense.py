"""What a sparse step has to give: the dense step, with all other rows put back."""

import re

import jax
import jax.numpy as jnp
import numpy as np

import paramtree as pt
from tests.helpers import assert_close, by_path, host

KEY = jax.random.key(0)
# No other array has these numbers of rows.
WORDS, USERS, WIDTH = 104, 56, 6
TABLES = "**/words", "**/users"


def model(s, batch):
    """Two tables, of which one is looked up twice, and state that the loss writes."""
    words = pt.layers.embedding(s / "words", batch["words"], WORDS, WIDTH).mean(1)
    first = pt.layers.embedding(s / "words", batch["words"][:, 0], WORDS, WIDTH)
    users = pt.layers.embedding(s / "users", batch["users"], USERS, WIDTH)
    s.assign("calls", s.state("calls", (), pt.initializers.zeros()) + 1)
    h = jnp.tanh(words.astype(float) + first.astype(float) * users.astype(float))
    return pt.layers.dense(s / "head", h, 1)[:, 0]


def loss(s, batch):
    errors = (model(s, batch) - batch["y"]) ** 2 * batch["mask"]
    return errors.sum() / batch["mask"].sum()


def batches(count, seed=0, rows=16):
    rng = np.random.default_rng(seed)
    for _ in range(count):
        yield {
            "words": np.int32(rng.zipf(1.3, (rows, 3)) * 37 % WORDS),
            "users": np.int32(rng.integers(USERS, size=rows)),
            "y": np.float32(rng.normal(size=rows)),
            "mask": np.float32(rng.random(rows) + 0.1),
        }


def first_params():
    return pt.init(model, KEY, next(batches(1)))


def looked_up(batch):
    return {"words/w": batch["words"], "users/w": batch["users"]}


def assert_dense_on_rows(found, dense, before, ids, tol=1e-5):
    """`ids` has for each table the rows that were looked up. Its others keep every bit."""
    found, expected, before = (
        {path: host(x) for path, x in by_path(state).items()} for state in (found, dense, before)
    )
    for table, rows in ids.items():
        paths = [path for path in expected if path.endswith(f"/{table}")]
        assert paths
        for path in paths:
            others = np.setdiff1d(np.arange(len(before[path])), rows)
            assert found[path][others].tobytes() == before[path][others].tobytes(), path
            expected[path] = expected[path].copy()
            expected[path][others] = before[path][others]
    assert {path: x.dtype for path, x in found.items()} == {p: x.dtype for p, x in expected.items()}
    assert_close(found, expected, tol)


def compiled(step, state, *args):
    return jax.jit(step, donate_argnums=0).lower(state, *args).compile()


def sent(program):
    """The shapes of all that the devices of a compiled program exchange."""
    lines = re.findall(r"= (.*?) (?:all-|collective-permute|reduce-scatter)", program.as_text())
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(lines))
    return [tuple(map(int, shape.split(","))) for shape in shapes]
