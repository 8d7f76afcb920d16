import gc
import os
from fnmatch import fnmatch

import jax
import pytest
from hypothesis import HealthCheck, settings

from tests.helpers import MESHES, ROOT

# The workers fill the cores already, so compiling one program in parallel only adds work.
os.environ["XLA_FLAGS"] = "--xla_cpu_parallel_codegen_split_count=1 " + os.getenv("XLA_FLAGS", "")
is_cached = jax.config.jax_compilation_cache_dir and jax.config.jax_enable_compilation_cache
if is_cached and jax.__version_info__ < (0, 12):
    # With the default scheduler, a cached program with several collectives can hang.
    os.environ["XLA_FLAGS"] += " --xla_cpu_enable_concurrency_optimized_scheduler=false"
jax.config.update("jax_num_cpu_devices", int(os.environ.get("JAX_NUM_CPU_DEVICES", 8)))
# Each operation would note pytest's stack.
jax.config.update("jax_traceback_in_locations_limit", 0)
jax.config.update("jax_default_matmul_precision", "highest")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Tests that run whole programs: scripts, pages, long loops, and processes that get killed.
PROGRAMS = (
    "tests/examples/",
    "tests/sharding/test_training.py",
    *(f"tests/test_{name}.py" for name in ("benchmarks", "docs", "scale", "types")),
    *(
        f"tests/storage/test_{name}.py"
        for name in ("buckets", "checkpoint_faults", "concurrency", "processes")
    ),
)
WIDE_TREES_ON_MESHES = "tests/exec/test_job.py::test_a_mesh_in_the_context_*-200-*"


def pytest_itemcollected(item):
    """What is slow without saying so. Other tests get the marker at about 0.2 s for each case."""
    params = item.callspec.params if hasattr(item, "callspec") else {}
    needs_server = "server" in item.fixturenames or params.get("folder") == "bucket"
    is_program = item.nodeid.startswith(PROGRAMS)
    if is_program or needs_server or fnmatch(item.nodeid, WIDE_TREES_ON_MESHES):
        item.add_marker("slow")


def pytest_ignore_collect(collection_path, config):
    """`make test` has no use for the programs, and their imports take seconds."""
    if config.option.markexpr.endswith("optimized and not slow"):
        return any(collection_path.is_relative_to(ROOT / path) for path in PROGRAMS) or None


@pytest.fixture(params=MESHES)
def mesh(request):
    return MESHES[request.param]()


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


def pytest_collection_finish():
    # Tracing makes many small objects, and each full collection would walk all imported modules.
    gc.freeze()
    gc.set_threshold(100_000)


def pytest_runtest_setup():
    # JAX's leak checker collects after each trace, and would walk all that earlier tests cached.
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _quick_machine_code(request, monkeypatch):
    """Most of a test's time is LLVM's, and most tests are about what is settled before it runs."""
    quick = request.node.get_closest_marker("optimized") is None
    jax.config.update("jax_disable_most_optimizations", quick)
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(int(quick)))  # For child processes.
