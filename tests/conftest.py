import gc
import os
import re

import jax
import pytest
from hypothesis import HealthCheck, settings

from tests.helpers import MESHES, ROOT

# The workers fill the cores already, so compiling one program in parallel only adds work.
os.environ["XLA_FLAGS"] = "--xla_cpu_parallel_codegen_split_count=1 " + os.getenv("XLA_FLAGS", "")
jax.config.update("jax_num_cpu_devices", int(os.environ.get("JAX_NUM_CPU_DEVICES", 8)))
jax.config.update(
    "jax_traceback_in_locations_limit", 0
)  # Each operation would note pytest's stack.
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


@pytest.fixture(params=MESHES)
def mesh(request):
    return MESHES[request.param]()


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


# Most of a test's time is LLVM's. These test what is settled before it runs: paths, shardings,
# collectives and formulas. Rounding, ranges and whole programs are tested on optimized code.
UNOPTIMIZED = re.compile(
    r"(exec|layers|math|model|sharding|storage|tree|inspect)/(?!test_running_norm|test_ranges).*"
    r"|train/(?!test_optimizer).*"
    r"|update/test_(delayed|packing|properties|store|vectors)\.py"
    r"|examples/test_(envs|tour|wide_and_deep)\.py"
    r"|test_(?!derivatives|package)\w+\.py"
)

# What these tests need is missing from JAX 0.9, whatever paramtree does.
NEED_JAX_0_10 = {
    "a compiled program on the CPU cannot offload": r"offload|where_its_first_row_does\[1",
    "jax.set_mesh does not take None": r"never_a_whole_variable\[\w+-False",
}


def pytest_collection_finish():
    # Tracing makes many small objects, and each full collection would walk all imported modules.
    gc.freeze()
    gc.set_threshold(100_000)


def pytest_itemcollected(item):
    if UNOPTIMIZED.fullmatch(item.path.relative_to(ROOT / "tests").as_posix()):
        item.add_marker("unoptimized")
    for reason, pattern in NEED_JAX_0_10.items():
        if jax.__version_info__ < (0, 10) and re.search(pattern, item.nodeid):
            item.add_marker(pytest.mark.skip(reason=f"before JAX 0.10, {reason}"))


@pytest.fixture(autouse=True)
def _quick_machine_code(request, monkeypatch):
    quick = request.node.get_closest_marker("unoptimized") is not None
    jax.config.update("jax_disable_most_optimizations", quick)
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(int(quick)))  # For child processes.
