"""Actor threads play gymnasium's CartPole while a learner trains on their rollouts.

The actors read the policy from a `pt.Store`, so it is a few updates old when the learner gets
their data. V-trace (Espeholt et al., 2018) corrects for that lag. With `--processes`, the actors
are processes, which follow the learner through `pt.Checkpoints`.
"""

import argparse
import multiprocessing
import queue
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
from envs import CartPole
from tqdm import tqdm

import paramtree as pt

ENVS, UNROLL = 16, 16  # The size of one rollout.
GAMMA, ENTROPY = 0.99, 0.01
POLL = 0.1  # Seconds that an actor or the learner waits before it checks on the others.
env = CartPole()


class Rollout(NamedTuple):
    obs: np.ndarray  # One row longer than the rest: it ends with what the last action led to.
    action: np.ndarray
    log_prob: np.ndarray  # Of the action, under the version that the actor had.
    reward: np.ndarray
    terminated: np.ndarray
    resetting: np.ndarray  # gymnasium spends the step after an episode's end on the reset.


def mlp(s: pt.Scope, obs: jax.Array, outputs: int) -> jax.Array:
    h = jnp.tanh(pt.layers.dense(s / "fc1", obs * env.obs_scale, 64))
    h = jnp.tanh(pt.layers.dense(s / "fc2", h, 64))
    return pt.layers.dense(s / "head", h, outputs, w_init=pt.initializers.zeros())


def policy(s: pt.Scope, obs: jax.Array) -> jax.Array:
    return jax.nn.log_softmax(mlp(s, obs, 2))


def agent(s: pt.Scope, obs: jax.Array) -> tuple[jax.Array, jax.Array]:
    return policy(s / "policy", obs), mlp(s / "critic", obs, 1)[..., 0]


def vtrace(values: jax.Array, ratio: jax.Array, rollout: Rollout) -> jax.Array:
    """How far the V-trace target of each step lies above its value."""
    # A reset has no weight, which also keeps one episode's errors out of the one before it.
    weight = jnp.minimum(ratio, 1) * ~rollout.resetting
    discount = GAMMA * ~rollout.terminated
    # Scaling the rewards keeps the values within [0, 1].
    error = (1 - GAMMA) * rollout.reward + discount * values[1:] - values[:-1]

    def back(later, step):
        weight, discount, error = step
        now = weight * (error + discount * later)
        return now, now

    return jax.lax.scan(back, jnp.zeros_like(error[0]), (weight, discount, error), reverse=True)[1]


def loss(s: pt.Scope, rollout: Rollout) -> jax.Array:
    log_probs, values = agent(s, rollout.obs)
    taken = jnp.take_along_axis(log_probs[:-1], rollout.action[..., None], -1)[..., 0]
    advantage = jax.lax.stop_gradient(vtrace(values, jnp.exp(taken - rollout.log_prob), rollout))
    target = jax.lax.stop_gradient(values[:-1]) + advantage
    s.add_loss("critic", jnp.mean((values[:-1] - target) ** 2))
    s.add_loss("entropy", ENTROPY * jnp.mean(jnp.sum(jnp.exp(log_probs) * log_probs, -1)))
    return -jnp.mean(taken * (advantage - advantage.mean()) / (advantage.std() + 1e-3))


forward = jax.jit(partial(pt.apply, policy))


def from_store(store: pt.Store, version: int) -> tuple[int, pt.Params]:
    return store.read()


def from_disk(checkpoints: pt.Checkpoints, version: int) -> tuple[int, pt.Params]:
    # Each rollout leads to a new step, so one that is newer than the actor's will come.
    return checkpoints.load(min_step=version + 1, timeout=POLL)


def act(
    read: Callable, rollouts: queue.Queue, stop: threading.Event, rng: np.random.Generator
) -> None:
    """Put `(version, rollout)` into the queue until `stop` is set."""
    with closing(gymnasium.make_vec(env.name, ENVS, vectorization_mode="sync")) as envs:
        obs, _ = envs.reset(seed=int(rng.integers(2**31)))
        ended, version = np.zeros(ENVS, bool), -1
        while not stop.is_set():
            try:
                version, params = read(version)
            except (pt.WaitTimeoutError, pt.MissingFileError):
                continue
            seen, steps = [obs], []
            for _ in range(UNROLL):
                log_probs = np.asarray(forward(params, obs))
                action = (log_probs + rng.gumbel(size=log_probs.shape)).argmax(-1)
                obs, reward, terminated, truncated, _ = envs.step(action)
                seen.append(obs)
                steps.append((action, log_probs[range(ENVS), action], reward, terminated, ended))
                ended = terminated | truncated
            rollout = Rollout(np.stack(seen), *map(np.stack, zip(*steps, strict=True)))
            while not stop.is_set():
                with suppress(queue.Full):
                    rollouts.put((version, rollout), timeout=POLL)
                    break


def stay_on_the_cpu() -> None:
    """Leave any accelerator, and its memory, to the learner's process."""
    jax.config.update("jax_platforms", "cpu")


def receive(rollouts: queue.Queue, actors: list[Future]) -> tuple[int, Rollout]:
    """The next item of the queue. The error of an actor that has failed is raised here."""
    while True:
        for actor in actors:
            if actor.done():
                actor.result()
        with suppress(queue.Empty):
            return rollouts.get(timeout=POLL)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--updates", type=int, default=1500)
    parser.add_argument("--actors", type=int, default=3)
    parser.add_argument("--processes", action="store_true", help="run the actors as processes")
    args = parser.parse_args(argv)
    if args.updates < 1 or args.actors < 1:
        parser.error("--updates and --actors must be 1 or more")

    opt = pt.Optimizer(pt.optim.adam(optax.linear_schedule(1e-3, 0.0, args.updates)), clip_norm=1.0)
    state = opt.init(pt.init(agent, jax.random.key(args.seed), jnp.zeros(4)))
    learn = opt.minimize(loss, donate=True)

    with ExitStack() as stack:
        # Both keep copies, so the learner can donate its state while the actors read. A short queue
        # holds the actors back, which limits how stale their rollouts get.
        if args.processes:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            checkpoints = stack.enter_context(pt.Checkpoints(folder, keep=1))
            checkpoints.save(0, state.params.scope("policy"))
            read, publish = partial(from_disk, checkpoints), checkpoints.save
            # JAX runs threads of its own, which a fork would not copy.
            context = multiprocessing.get_context("spawn")
            shared = stack.enter_context(context.Manager())
            rollouts, stop = shared.Queue(args.actors), shared.Event()
            pool = ProcessPoolExecutor(args.actors, context, initializer=stay_on_the_cpu)
        else:
            store = pt.Store(state.params.scope("policy"))
            read, publish = partial(from_store, store), lambda _, params: store.write(params)
            rollouts, stop = queue.Queue(args.actors), threading.Event()
            pool = ThreadPoolExecutor(args.actors, thread_name_prefix="actor")
        stack.enter_context(pool)
        # The pool waits for its actors, so they must stop after an error or Ctrl-C too.
        stack.callback(stop.set)

        rngs, lags = np.random.default_rng(args.seed).spawn(args.actors), []
        actors = [pool.submit(act, read, rollouts, stop, rng) for rng in rngs]
        for done in (bar := tqdm(range(args.updates), desc="actor-learner")):
            version, rollout = receive(rollouts, actors)
            lags.append(done - version)
            state, _ = learn(state, rollout)
            publish(done + 1, state.params.scope("policy"))
            bar.set_postfix(staleness=lags[-1], refresh=False)
    for actor in actors:
        actor.result()

    print(f"staleness in updates: mean {np.mean(lags):.1f}, max {max(lags)}")
    params = state.params.scope("policy")
    score = env.evaluate(lambda obs: forward(params, obs).argmax(-1), args.seed)
    print(f"mean return: {score:.1f}")


if __name__ == "__main__":
    main()
