import multiprocessing
import re
import threading

import actor_learner
import numpy as np
import pytest
from actor_learner import GAMMA, Rollout

import paramtree as pt

pytestmark = pytest.mark.optimized


def actor_threads():
    return [t for t in threading.enumerate() if t.name.startswith("actor")]


def test_the_learner_improves_on_the_rollouts_of_its_actors(capsys):
    actor_learner.main(["--updates", "200", "--actors", "2"])
    *_, staleness, last = capsys.readouterr().out.splitlines()
    # An untrained policy falls after about 10 steps.
    assert float(re.fullmatch(r"mean return: (\S+)", last)[1]) > 50
    # Actors that never read a new version would lag by 100 updates on average.
    assert 0 < float(re.search(r"mean (\S+),", staleness)[1]) < 10
    assert not actor_threads()


def test_actor_processes_follow_the_learner_through_checkpoints(capsys):
    actor_learner.main(["--updates", "200", "--actors", "2", "--processes"])
    *_, staleness, last = capsys.readouterr().out.splitlines()
    assert float(re.fullmatch(r"mean return: (\S+)", last)[1]) > 50
    assert float(re.search(r"mean (\S+),", staleness)[1]) < 10
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("method", ["read", "write"], ids=["actor", "learner"])
def test_an_error_in_one_thread_ends_them_all(monkeypatch, method):
    real, once = getattr(pt.Store, method), threading.Lock()

    def fail_once(store, *args):
        if store.version >= 2 and once.acquire(blocking=False):
            raise RuntimeError("planted")
        return real(store, *args)

    monkeypatch.setattr(pt.Store, method, fail_once)
    with pytest.raises(RuntimeError, match="planted"):
        actor_learner.main(["--updates", "1000"])
    assert not actor_threads()


def test_on_policy_targets_are_returns_that_stop_at_the_end_of_an_episode():
    # The first episode falls at step 1, and the second runs out of time at step 3.
    values, time = np.array([0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7]), np.arange(6)
    resetting = np.isin(time, [2, 4])
    rollout = Rollout(None, None, None, 1.0 * ~resetting, time == 1, resetting)
    targets = values[:-1] + actor_learner.vtrace(values, np.ones(6), rollout)
    r = 1 - GAMMA
    expected = [r + GAMMA * r, r, 0.3, r + GAMMA * 0.5, 0.5, r + GAMMA * 0.7]
    np.testing.assert_allclose(targets, expected, atol=1e-6)
