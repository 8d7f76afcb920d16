"""Soft actor-critic on Pendulum: stacked twin critics, and three optimizers on one tree."""

import argparse
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from envs import EnvState, Pendulum, Transition
from tqdm import tqdm

import paramtree as pt

ENVS, UPDATES, BATCH = 8, 200, 128
GAMMA, TAU, TARGET_ENTROPY = 0.98, 0.01, -1.0
env = Pendulum()


class Agent(NamedTuple):
    params: pt.Params  # actor/..., critic/... and temperature/log.
    target: pt.Params  # critic/... alone.
    opt_states: dict[str, Any]


class Run(NamedTuple):
    """All that one round hands to the next, and so all that a checkpoint needs."""

    agent: Agent
    replay: Transition  # A row for each round.
    envs: EnvState
    key: jax.Array


def mlp(s: pt.Scope, x: jax.Array, features: int) -> jax.Array:
    for name in ("fc1", "fc2"):
        x = jax.nn.relu(pt.layers.dense(s / name, x, 64))
    return pt.layers.dense(s / "head", x, features)


def actor(s: pt.Scope, obs: jax.Array, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A torque for standard normal `noise`, and the log-density of `torque / max_torque`."""
    mean, log_std = jnp.split(mlp(s / "actor", obs * env.obs_scale, 2), 2, -1)
    log_std = log_std.clip(-5, 2)
    x = mean + jnp.exp(log_std) * noise
    # This is log(1 - tanh(x)**2), in a form that stays finite where tanh rounds to 1.
    log_slope = 2 * (jnp.log(2) - x - jax.nn.softplus(-2 * x))
    log_prob = jax.scipy.stats.norm.logpdf(noise) - log_std - log_slope
    return env.max_torque * jnp.tanh(x), log_prob.sum(-1)


def critics(s: pt.Scope, obs: jax.Array, action: jax.Array) -> jax.Array:
    """Both critics' values, on the first axis. Each has its own slice of the stacked weights."""
    x = jnp.concatenate([obs * env.obs_scale, action / env.max_torque], -1)
    return jax.vmap(lambda twin: mlp(twin, x, 1)[..., 0])(s.stack("critic", 2))


def log_temperature(s: pt.Scope) -> jax.Array:
    return s.param("temperature/log", (), pt.initializers.zeros())


def networks(s: pt.Scope, obs: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Uses every variable, so that one `pt.init` creates them all."""
    return critics(s, obs, actor(s, obs, 0.0)[0]), log_temperature(s)


def critic_loss(s: pt.Scope, batch: Transition, noise: jax.Array, target: pt.Params) -> jax.Array:
    action, log_prob = actor(s, batch.next_obs, noise)
    future = pt.apply(critics, target, batch.next_obs, action).min(0)
    soft = future - jnp.exp(log_temperature(s)) * log_prob
    goal = batch.reward + GAMMA * soft * ~batch.terminated
    return jnp.mean((critics(s, batch.obs, batch.action) - goal) ** 2)


def actor_loss(s: pt.Scope, obs: jax.Array, noise: jax.Array) -> jax.Array:
    action, log_prob = actor(s, obs, noise)
    return jnp.mean(jnp.exp(log_temperature(s)) * log_prob - critics(s, obs, action).min(0))


def temperature_loss(s: pt.Scope, obs: jax.Array, noise: jax.Array) -> jax.Array:
    entropy = -actor(s, obs, noise)[1].mean()
    return log_temperature(s) * (entropy - TARGET_ENTROPY)


# Each loss reads the whole tree and is differentiated by one part, so none needs stop_gradient.
LOSSES = {"critic": critic_loss, "actor": actor_loss, "temperature": temperature_loss}
CRITIC_ADAM, ACTOR_ADAM = pt.optim.adam(2e-3), pt.optim.adam(1e-3)
# A last layer has a rule of its own, so that Adam's count can start again with it.
OPTIMIZERS = {
    "critic": pt.Optimizer({"critic/head": CRITIC_ADAM, "**": CRITIC_ADAM}, where="critic"),
    "actor": pt.Optimizer({"actor/head": ACTOR_ADAM, "**": ACTOR_ADAM}, where="actor"),
    "temperature": pt.Optimizer(pt.optim.adam(1e-3), where="temperature"),
}


def new_agent(key: jax.Array) -> Agent:
    params = pt.init(networks, key, jnp.zeros(3))
    opt_states = {part: opt.init(params).opt_state for part, opt in OPTIMIZERS.items()}
    return Agent(params, pt.clone(params.select("critic")), opt_states)


def descend(agent: Agent, part: str, *args: Any) -> Agent:
    """One step on one part's loss. The other parts pass through."""
    _, grads = pt.value_and_grad(LOSSES[part], where=part)(agent.params, *args)
    params, opt_state = OPTIMIZERS[part].update(agent.params, agent.opt_states[part], grads)
    return agent._replace(params=params, opt_states=agent.opt_states | {part: opt_state})


def learn(key: jax.Array, agent: Agent, batch: Transition) -> Agent:
    next_noise, noise = jax.random.normal(key, (2, *batch.action.shape))
    agent = descend(agent, "critic", batch, next_noise, agent.target)
    agent = descend(agent, "actor", batch.obs, noise)
    agent = descend(agent, "temperature", batch.obs, noise)
    target = pt.polyak(agent.target, source=agent.params.select("critic"), tau=TAU)
    return agent._replace(target=target)


def reset_heads(key: jax.Array, agent: Agent) -> Agent:
    """New last layers for the actor and the critics, with new optimizer state and targets."""
    new = pt.init(networks, key, jnp.zeros(3))
    params, opt_states = agent.params, dict(agent.opt_states)
    for part in ("actor", "critic"):
        state = pt.TrainState(params, opt_states[part], step=0)
        state = OPTIMIZERS[part].reset(state, f"{part}/head", params=new)
        params, opt_states[part] = state.params, state.opt_state
    return Agent(params, pt.copy(agent.target, source=new, where="critic/head"), opt_states)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--rounds", type=int, default=50, help=f"of {ENVS} episodes and {UPDATES} updates"
    )
    parser.add_argument(
        "--reset-every",
        type=int,
        metavar="N",
        help="reset the last layers every N rounds, while at least N/2 are left to recover in",
    )
    parser.add_argument(
        "--checkpoints", metavar="DIR", help="save each round here or at this URL, and resume"
    )
    args = parser.parse_args(argv)
    if args.rounds < 1 or (args.reset_every is not None and args.reset_every < 1):
        parser.error("--rounds and --reset-every must be 1 or more")

    def collect(key, params, envs):
        def act(key, obs):
            return pt.apply(actor, params, obs, jax.random.normal(key, (ENVS, 1)))[0]

        envs, steps = env.rollout(key, envs, act, env.max_steps)
        return envs, jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), steps)

    @partial(jax.jit, donate_argnums=0)
    def train(run, i):
        key, collect_key, reset_key, learn_key = jax.random.split(run.key, 4)
        agent = run.agent
        envs, steps = collect(collect_key, agent.params, run.envs)
        replay = pt.put(run.replay, i, steps)

        def update(agent, key):
            round_key, row_key, noise_key = jax.random.split(key, 3)
            rounds = jax.random.randint(round_key, (BATCH,), 0, i + 1)
            rows = jax.random.randint(row_key, (BATCH,), 0, len(steps.obs))
            return learn(noise_key, agent, jax.tree.map(lambda x: x[rounds, rows], replay)), None

        if n := args.reset_every:
            is_due = (i > 0) & (i % n == 0) & (args.rounds - i >= n / 2)
            agent = jax.lax.cond(is_due, partial(reset_heads, reset_key), lambda a: a, agent)
        agent, _ = jax.lax.scan(update, agent, jax.random.split(learn_key, UPDATES))
        return Run(agent, replay, envs, key), steps.reward.sum() / ENVS

    init_key, env_key, train_key = jax.random.split(jax.random.key(args.seed), 3)
    agent, envs = new_agent(init_key), jax.vmap(env.reset)(jax.random.split(env_key, ENVS))
    _, one_round = jax.eval_shape(collect, train_key, agent.params, envs)
    replay = jax.tree.map(lambda x: jnp.zeros((args.rounds, *x.shape), x.dtype), one_round)
    done, run = 0, Run(agent, replay, envs, train_key)

    flags = {"seed": args.seed, "rounds": args.rounds, "reset_every": args.reset_every}
    with pt.Checkpoints(args.checkpoints) if args.checkpoints else nullcontext() as checkpoints:
        if checkpoints and checkpoints.steps:
            done, _ = checkpoints.load(scope="key")  # Other flags may mean other shapes.
            if (saved := pt.metadata(checkpoints.path(done))) != flags:
                parser.error(f"{args.checkpoints} holds a run with {saved}")
            done, run = checkpoints.load(like=run)
            print(f"resumed after round {done}")
        for i in (bar := tqdm(range(done, args.rounds), "SAC", args.rounds, initial=done)):
            run, score = train(run, i)
            if checkpoints:
                checkpoints.save(i + 1, run, metadata=flags, score=score)
            temperature = jnp.exp(run.agent.params["temperature/log"])
            bar.set_postfix(score=f"{score:.0f}", temperature=f"{temperature:.3f}", refresh=False)

    noiseless = jax.jit(lambda params, obs: pt.apply(actor, params, obs, 0.0)[0])
    if checkpoints and checkpoints.scores:
        best = checkpoints.best
        _, params = checkpoints.load(like=run.agent.params, step=best, scope="agent/params")
        print(
            f"best round: {best}, return {env.evaluate(partial(noiseless, params), args.seed):.1f}"
        )
    print(f"mean return: {env.evaluate(partial(noiseless, run.agent.params), args.seed):.1f}")


if __name__ == "__main__":
    main()
