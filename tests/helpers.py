"""Trees, meshes and assertions that the tests share."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import combinations, product
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import paramtree as pt

ROOT = Path(__file__).parent.parent
COLLECTIVES = re.compile(r"all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter")


def make_mesh(shape, kind=AxisType.Auto):
    names = ("data", "model")[: len(shape)]
    return Mesh(np.array(jax.devices("cpu")).reshape(shape), names, axis_types=(kind,) * len(shape))


MESHES = {
    "auto8": lambda: make_mesh((8,)),
    "auto4x2": lambda: make_mesh((4, 2)),
    "explicit8": lambda: make_mesh((8,), AxisType.Explicit),
    "explicit4x2": lambda: make_mesh((4, 2), AxisType.Explicit),
}
both_axis_types = pytest.mark.parametrize("mesh", ["auto4x2", "explicit4x2"], indirect=True)
both_forms = pytest.mark.parametrize("form", [pt.Params, pt.pack], ids=["params", "packed"])
# Axes for `pairwise`.
AXIS_TYPES = ["auto4x2", "explicit4x2"]
BOTH_FORMS = {"params": pt.Params, "packed": pt.pack}
EAGER_AND_JIT = {"eager": lambda f: f, "jit": jax.jit}
needs_offloading, needs_no_mesh, needs_explicit_vmap = (
    pytest.mark.skipif(jax.__version_info__ < (0, 10), reason=f"before JAX 0.10, {reason}")
    for reason in (
        "a compiled program on the CPU cannot offload",
        "set_mesh does not take None",
        "vmap over an Explicit axis cannot select a constant",
    )
)


def pairwise(**axes):
    """Parametrize a costly test so that any two values of two axes meet in some case.

    The first cases have every value between them, and the others are marked `slow`. An axis is a
    list of values, or a dict of them by id. `mesh` lists names in `MESHES`, and counts as two axes:
    the type and the shape.
    """
    axes = {
        name: axis if isinstance(axis, dict) else {getattr(x, "__name__", str(x)): x for x in axis}
        for name, axis in axes.items()
    }

    def values(ids):
        row = dict(zip(axes, ids, strict=True))
        if mesh := row.pop("mesh", None):
            row |= {"mesh type": mesh.startswith("auto"), "mesh shape": mesh.endswith("8")}
        return row.items()

    rows = {
        ids: (set(values(ids)), set(combinations(values(ids), 2)))
        for ids in product(*axes.values())
    }
    unseen, unmet = (set().union(*sets) for sets in zip(*rows.values(), strict=True))
    cases = []
    while unmet:
        ids = max(rows, key=lambda ids: (len(rows[ids][0] & unseen), len(rows[ids][1] & unmet)))
        marks = () if unseen else pytest.mark.slow
        cases.append(
            pytest.param(*map(dict.get, axes.values(), ids), id="-".join(ids), marks=marks)
        )
        unseen, unmet = unseen - rows[ids][0], unmet - rows[ids][1]
    return pytest.mark.parametrize(list(axes), cases, indirect=list(axes.keys() & {"mesh"}))


def named(mesh, *spec):
    return NamedSharding(mesh, PartitionSpec(*spec))


def reference(name):
    return json.loads((ROOT / "tests" / "data" / f"{name}.json").read_text())


def random_tree(seed=0, dtype=jnp.float32, **shapes):
    shapes = shapes or {"fc1/w": (8, 16), "fc1/b": (16,), "head/w": (16, 8), "head/b": (8,)}
    rng = np.random.default_rng(seed)
    return pt.Params({path: rng.normal(size=shape).astype(dtype) for path, shape in shapes.items()})


def host(x):
    is_key = isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(x) if is_key else x)


def by_path(tree):
    return dict(
        tree.items() if isinstance(tree, (pt.Params, pt.Packed)) else pt.Params.from_tree(tree)
    )


def assert_same(actual, expected):
    """Equal paths, dtypes, shapes and bits."""
    actual, expected = by_path(actual), by_path(expected)
    assert list(actual) == list(expected)
    for path, x in actual.items():
        assert (x.dtype, x.shape) == (expected[path].dtype, expected[path].shape), path
        assert host(x).tobytes() == host(expected[path]).tobytes(), (path, x, expected[path])


def assert_close(actual, expected, tol=1e-5):
    actual, expected = by_path(actual), by_path(expected)
    assert list(actual) == list(expected)
    for path, x in actual.items():
        a, b = (host(v).astype(np.complex128) for v in (x, expected[path]))
        assert a.shape == b.shape, path
        np.testing.assert_allclose(a, b, rtol=tol, atol=tol, err_msg=path)


def assert_laid_out_alike(actual, expected):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert a.sharding.is_equivalent_to(getattr(b, "sharding", b), a.ndim), (a.sharding, b)


def addresses(tree):
    return {
        s.data.unsafe_buffer_pointer() for x in jax.tree.leaves(tree) for s in x.addressable_shards
    }


def alive(*trees):
    return not any(x.is_deleted() for x in jax.tree.leaves(trees))


@contextmanager
def compilations():
    """A list that gets an entry for each program that XLA compiles."""
    seen = []

    def listen(event, duration, **kw):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(kw.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@contextmanager
def raises(builtin, *phrases):
    """A paramtree error that is also `builtin`, and says each of `phrases`."""
    with pytest.raises(pt.ParamtreeError) as caught:
        yield caught
    assert isinstance(caught.value, builtin)
    text = "\n".join([str(caught.value), *getattr(caught.value, "__notes__", [])])
    for phrase in phrases:
        assert phrase in text, text


def notices(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "paramtree"]


def bytes_read(call):
    counters = Path("/proc/self/io")
    if not counters.exists():
        pytest.skip("this system does not count the bytes that a process reads")
    before = int(counters.read_text().split()[1])
    call()
    return int(counters.read_text().split()[1]) - before


def python(*args, timeout=240, check=True, cwd=ROOT, launcher=(), **env):
    """Run Python in a process of its own, where JAX has one device."""
    done = subprocess.run(
        [*launcher, sys.executable, *map(str, args)],
        capture_output=True,
        text=True,
        timeout=timeout,
        cwd=cwd,
        env=os.environ | env,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


_JOIN = """
import sys, jax, numpy as np, paramtree as pt
address, rank = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(
    address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
"""


def in_two_processes(code, *args, **env):
    """Run `code` as both processes of one job. It has its `rank`, and `args` in `sys.argv[3:]`."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    run = partial(python, "-c", _JOIN + code, address, timeout=120, **env)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda rank: run(rank, *args), range(2)))


def without_roots_rights():
    """What launches a program that cannot ignore permissions."""
    drop = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.geteuid() == 0 else []
    if drop and (not shutil.which("setpriv") or subprocess.run([*drop, "true"]).returncode):
        pytest.skip("root cannot give up its rights here")
    return drop


def hub_file(repo, name):
    """A file from the Hugging Face hub, or a skip where that cannot be reached."""
    import huggingface_hub

    try:
        return huggingface_hub.hf_hub_download(repo, name)
    except (OSError, huggingface_hub.errors.HfHubHTTPError) as error:
        pytest.skip(f"{repo} cannot be downloaded: {error}")
