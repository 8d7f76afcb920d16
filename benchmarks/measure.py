"""The method: check that contenders agree, warm up, alternate them, and keep every round."""

import ctypes
import gc
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import paramtree as pt


class Contender(NamedTuple):
    step: Callable[[Any], Any]  # From one state to the next.
    state: Any
    result: Callable[[Any], Any] | None = lambda state: state  # What must agree with the peer's.
    wait: Callable[[Any], Any] = jax.block_until_ready
    rest: Callable[[], Any] | None = None  # Runs after each call, off the clock.
    # From the state to the compiled step. Its temporaries are then given as the memory.
    compiled: Callable[[Any], jax.stages.Compiled] | None = None


@dataclass
class Case:
    name: str
    contenders: dict[str, Callable[[], Contender]]  # The first is the peer.
    nbytes: int = 0  # The size of the tree.
    passes: int = 0  # How often a call must read or write that much.
    cold: bool = False  # Whether each call starts without compiled programs.
    tolerance: float = 1e-5
    rounds: int = 15
    round_seconds: float = 0.1  # About how long each contender is called in one round.
    most_calls: int = 2000  # In one round.
    reads_memory: bool = True
    # Whether a contender frees hundreds of megabytes. The next call pays for that, so is not timed.
    frees_much: bool = False


class Skip(Exception):
    """This contender cannot run here."""


def jitted(step, state, *arguments, result=lambda state: state):
    """A contender that calls `step(state, *arguments)` under `jit`, and donates its state."""
    step = jax.jit(step, donate_argnums=0)
    return Contender(
        lambda state: step(state, *arguments),
        state,
        result,
        compiled=lambda state: step.lower(state, *arguments).compile(),
    )


def stepping(step, state, batch, *, result):
    """A contender that calls a `step` from `minimize` as it is. `jit` only shows its memory."""
    inside_jit = jitted(lambda *args: step(*args)[0], state, batch, result=result)
    return inside_jit._replace(step=lambda state: step(state, batch)[0])


def run(case, quick):
    rows, active = _first_calls(case, quick)
    calls = dict.fromkeys(active, 1)
    if quick:
        rounds = 1
    elif case.cold:
        rounds = 3
    else:
        rounds = case.rounds
        for name in active:
            calls[name], active[name] = _warm_up(active[name], case)
    order = list(active)
    for _ in range(rounds):
        for name in order:
            if case.frees_much:
                _, active[name] = _time(active[name], 1)
            seconds, active[name] = _time(active[name], calls[name], case.cold)
            rows[name]["rounds"].append(seconds)
        order.reverse()
    if case.reads_memory and not case.cold:
        for name in active:
            rows[name]["memory"] = _extra_memory(active[name])
    return {"name": case.name, "nbytes": case.nbytes, "passes": case.passes, "rows": rows}


def _first_calls(case, quick):
    """Time and check one call of each contender. Gives their rows, and those that can run."""
    rows = {}
    active = {}
    expected = None
    for name, make in case.contenders.items():
        try:
            contender = make()
        except (Skip, ModuleNotFoundError) as reason:
            rows[name] = {"skipped": str(reason)}
            continue
        contender.wait(contender.state)
        # Cold, so that no contender profits from a program that the one before it compiled.
        first, contender = _time(contender, 1, cold=not quick)
        if contender.result is not None:
            found = _sample(contender.result(contender.state))
            if expected is None:
                expected = found
            _check_agreement(f"{case.name}: {name}", found, expected, case.tolerance)
        rows[name] = {"first": first, "rounds": [], "memory": None}
        active[name] = contender
    return rows, active


def _warm_up(contender, case):
    """How many calls fill a round, and the contender after the calls that showed it."""
    _, contender = _time(contender, 2)  # These compile again, since a later contender began cold.
    once, contender = _time(contender, 2)
    return max(1, min(int(case.round_seconds / once), case.most_calls)), contender


def _time(contender, calls, cold=False):
    step = contender.step
    state = contender.state
    if cold:
        jax.clear_caches()
    start = time.perf_counter()
    for _ in range(calls):
        state = step(state)
        if contender.rest is not None:
            paused = time.perf_counter()
            contender.rest()
            start += time.perf_counter() - paused
    contender.wait(state)
    return (time.perf_counter() - start) / calls, contender._replace(state=state)


def _sample(tree):
    """Up to about a thousand values of each leaf."""
    leaves = {path: np.asarray(x).reshape(-1) for path, x in pt.Params.from_tree(tree).items()}
    return {path: x[:: x.size // 1000 | 1].astype(np.float64) for path, x in leaves.items()}


def _check_agreement(label, found, expected, tolerance):
    if found.keys() != expected.keys():
        raise AssertionError(f"{label} has other paths than its peer")
    for path, x in found.items():
        np.testing.assert_allclose(
            x, expected[path], rtol=tolerance, atol=tolerance / 10, err_msg=f"{label}, {path}"
        )


def _extra_memory(contender):
    """The peak during one call, above what was in use before it. `None` where it is not known."""
    if contender.compiled is not None:
        return contender.compiled(contender.state).memory_analysis().temp_size_in_bytes
    gc.collect()
    device = jax.devices()[0]
    if before := device.memory_stats():
        # A device's peak cannot be reset, so this is known only where the call sets a new one.
        _time(contender, 1)
        peak = device.memory_stats()["peak_bytes_in_use"]
        return peak - before["bytes_in_use"] if peak > before["peak_bytes_in_use"] else None
    try:
        # Otherwise the call reuses memory that earlier ones freed, and seems to need none.
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    except (OSError, AttributeError, TypeError):
        return None
    before = _resident("VmRSS")
    _time(contender, 1)
    return max(0, _resident("VmHWM") - before)


def _resident(key):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith(key))


def bandwidth(quick):
    """Bytes per second of `x += y` in place, which is three passes over arrays beyond any cache."""
    x, y = (jnp.arange(2**10 if quick else 2**27, dtype=jnp.float32) + i for i in range(2))
    add = jax.jit(jnp.add, donate_argnums=0)
    contender = Contender(lambda x: add(x, y), x)
    rounds = []
    for _ in range(9):
        seconds, contender = _time(contender, 3)
        rounds.append(seconds)
    return 3 * y.nbytes / min(rounds)
