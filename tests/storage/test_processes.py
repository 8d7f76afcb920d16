"""`Checkpoints` in a job of two processes."""

import os

import pytest

from tests.helpers import in_two_processes
from tests.storage.test_checkpoints import names

pytestmark = pytest.mark.core

JOB = """
import os, orbax.checkpoint
from jax.experimental import multihost_utils
from tests.helpers import raises
folder = sys.argv[3]
placement, gathered = pt.sharding.Placement(jax.devices()), []
gather = multihost_utils.process_allgather
multihost_utils.process_allgather = lambda x, **kw: gathered.append(x.nbytes) or gather(x, **kw)
double = jax.jit(lambda x: 2 * x, donate_argnums=0)
for sharded in (False, True):
    rows = placement.batch(np.full(2, rank + 1))
    with pt.Checkpoints(f"{folder}/{sharded}", keep=2, sharded=sharded) as checkpoints:
        for step in (1, 2, 3):
            checkpoints.save(step, {"rows": rows, "n": step}, metadata={"n": step})
            rows = double(rows)
    step, found = checkpoints.load({"rows": rows, "n": 0})
    assert (step, found["n"], checkpoints.steps) == (3, 3, [2, 3])
    assert found["rows"].addressable_data(0).tolist() == [4 * (rank + 1)] * 2
    with raises(ValueError, "different steps"):
        checkpoints.save(4 + rank, {"rows": rows})
    with raises(ValueError, "metadata"):
        checkpoints.save(4, {"rows": rows}, metadata={"rank": rank})
    with raises(ValueError, "buffer", "process 1"):
        checkpoints.save(4, {"buffer": np.full(3, rank)})
    fsync, os.fsync = os.fsync, lambda _: 1 / 0
    with raises(OSError, "Cannot save", "division"):
        checkpoints.save(4, {"rows": rows})
    with raises(OSError, "Cannot save", "division"), checkpoints:
        checkpoints.save(4, {"rows": rows})
    os.fsync = fsync
    rates = jax.jit(lambda: jax.numpy.full(4, 0.5), out_shardings=rows.sharding)()
    other = pt.Checkpoints(f"{folder}/weak", sharded=sharded)
    other.save(1, rates)
    found = other.load(rates)[1]
    assert found.weak_type and found.sharding == rates.sharding

    with raises(ValueError, "below step 3"):
        checkpoints.save(1, {"rows": rows})
    with raises(FileNotFoundError, "no finished step 7"):
        checkpoints.remove(7)
    diverged = pt.Checkpoints(f"{folder}/diverged{sharded}", keep=1, sharded=sharded)
    for step, own in enumerate([1, 1, np.inf, np.nan]):  # Process 0 holds neither.
        tree = placement.batch(np.full(2**13, own if rank else 1, np.float32))
        diverged.save(step, tree)
    gathered.clear()
    step, found = diverged.load(tree)
    assert (step, diverged.steps) == (3, [1, 3])
    assert np.isnan(found.addressable_data(0)).all() == bool(rank)
    assert 0 < max(gathered) < tree.nbytes / 4
    diverged.remove(3)
    assert diverged.load(tree)[0] == 1

nan = pt.sharding.place({"w": np.full(2, np.nan)}, placement)["w"]
assert np.isnan(nan.addressable_data(0)).all()
with raises(pt.PlacementError, "different values"):
    pt.sharding.place({"w": np.full(2, rank)}, placement)

noise = placement.batch(np.random.default_rng(rank).integers(0, 256, 2**16, np.uint8))
with pt.Checkpoints(f"{folder}/flipped", sharded=True) as flipped:
    for step in (1, 2):
        flipped.save(step, noise)
if rank:
    data = max(flipped.path().glob("*_1/d/*"), key=lambda file: file.stat().st_size)
    raw = bytearray(data.read_bytes())
    raw[len(raw) // 2] ^= 1
    data.write_bytes(raw)
multihost_utils.sync_global_devices("flipped")
assert flipped.load(noise)[0] == 1
flipped.save(1, noise)
flipped.close()

handler = orbax.checkpoint.PyTreeCheckpointHandler
restore = handler.restore
def damaged_in_one(self, directory, *args, **kw):
    assert not (rank == 1 and directory.name == "step-00000003")
    return restore(self, directory, *args, **kw)
handler.restore = damaged_in_one
assert checkpoints.load({"rows": rows, "n": 0})[1]["n"] == 2
"""


def test_processes_save_fail_and_fall_back_together(tmp_path):
    in_two_processes(JOB, tmp_path)
    for sharded in (False, True):
        assert sorted(os.listdir(tmp_path / str(sharded))) == names([2, 3], sharded)
