"""The parts work together, and a run that joins them survives a kill."""

import signal

import jax
import pytest

import paramtree as pt
from tests import programs
from tests.helpers import assert_close, assert_same, python

pytestmark = [pytest.mark.slow, pytest.mark.core]

each_program = pytest.mark.parametrize(
    "program",
    [
        programs.league_of_adapters,
        programs.evolution_of_a_packed_policy,
        programs.population_of_sparse_tables,
    ],
)


@each_program
def test_a_run_ends_as_one_that_merges_and_takes_dense_steps(program, tmp_path):
    found = programs.run(program, tmp_path / "ours")
    assert_close(found, programs.run(program, tmp_path / "plain", plain=True), 1e-4)
    first, _ = program(plain=False)
    moved = pt.diff(first, found, where="**/params").moved
    assert max(moved.values()) > 0.1


@each_program
def test_a_killed_run_ends_as_one_that_is_left_alone(program, tmp_path):
    folder = tmp_path / "killed"
    code = f"import sys, tests.programs as p; p.run(p.{program.__name__}, sys.argv[1], die_after=4)"
    precision = jax.config.jax_default_matmul_precision  # It decides the last bits.
    killed = python("-c", code, folder, check=False, JAX_DEFAULT_MATMUL_PRECISION=precision)
    assert killed.returncode == -signal.SIGKILL
    assert pt.Checkpoints(folder).steps[-1] in (3, 4)
    assert_same(programs.run(program, folder), programs.run(program, tmp_path / "alone"))
