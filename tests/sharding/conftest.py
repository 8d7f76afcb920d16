import jax
import pytest


@pytest.fixture(autouse=True)
def _quick_machine_code():
    """Most of the time here is LLVM's. Layouts and collectives are settled before it runs."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
