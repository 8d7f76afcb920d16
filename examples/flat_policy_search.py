"""Policy search on CartPole in one flat vector: the cross-entropy method, or natural gradients."""

import argparse
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from envs import CartPole, Transition
from tqdm import tqdm

import paramtree as pt

EPISODES = 16  # For one candidate's score, and for one gradient.
BOUNDS = {"gain": (0.0, 1.0)}
MIN_STD = 0.05  # Keeps the population from collapsing onto its first elite.
GAMMA, STEP_KL, DAMPING, CG_STEPS = 0.99, 0.01, 1e-2, 10
env = CartPole()


def policy(s: pt.Scope, obs: jax.Array) -> jax.Array:
    """Log-probabilities of the actions. `gain` says how much of each sensor gets through."""
    x = obs * env.obs_scale * s.param("gain", (4,), pt.initializers.constant(0.5))
    h = jnp.tanh(pt.layers.dense(s / "fc", x, 8))
    return jax.nn.log_softmax(pt.layers.dense(s / "head", h, 2, w_init=pt.initializers.zeros()))


def greedy(params: pt.Params, obs: jax.Array) -> jax.Array:
    return pt.apply(policy, params, obs).argmax(-1)


def play(key: jax.Array, act: Callable) -> tuple[Transition, jax.Array]:
    """The steps of EPISODES environments, and which of them belong to the first episode."""
    reset_key, rollout_key = jax.random.split(key)
    envs = jax.vmap(env.reset)(jax.random.split(reset_key, EPISODES))
    _, steps = env.rollout(rollout_key, envs, act, env.max_steps)
    return steps, jnp.cumsum(steps.terminated, 0) == steps.terminated


def cem_step(
    key: jax.Array, params: pt.Params, std: jax.Array, size: int
) -> tuple[pt.Params, jax.Array, dict]:
    """Fits a Gaussian around `params` to the best eighth of `size` samples from it."""
    sample_key, play_key = jax.random.split(key)
    vectors = pt.ravel(params) + std * jax.random.normal(sample_key, (size, len(std)))
    drawn = pt.unravel(vectors, params)  # Every leaf gets the population's axis.
    population = pt.project(drawn, BOUNDS)

    def score(member):
        # All members start from the same states, so luck does not decide their ranks.
        steps, live = play(play_key, lambda _, obs: greedy(member, obs))
        return (steps.reward * live).sum(0).mean()

    scores = jax.vmap(score)(population)
    # The bounds are convex, so the mean of projected members is within them too.
    elite = pt.ravel(population, batch_ndim=1)[jax.lax.top_k(scores, size // 8)[1]]
    report = {"score": scores.mean(), "excess": pt.violations(drawn, BOUNDS)}
    return pt.unravel(elite.mean(0), params), jnp.maximum(elite.std(0), MIN_STD), report


def fisher_product(params: pt.Params, obs: jax.Array, weights: jax.Array) -> Callable:
    """`v -> F @ v`, for the Fisher matrix summed over `obs` with `weights`. F is never built."""
    probs = jnp.exp(pt.apply(policy, params, obs))

    # F is the Hessian of this, since it differs from the KL divergence by a constant.
    def cross_entropy(vector):
        log_probs = pt.apply(policy, pt.unravel(vector, params), obs)
        return -jnp.sum(weights[..., None] * probs * log_probs)

    return jax.linearize(jax.grad(cross_entropy), pt.ravel(params))[1]


def advantages(rewards: jax.Array, live: jax.Array) -> jax.Array:
    """Discounted returns, less the mean over the episodes that are live at the same time."""

    def back(later, reward):
        total = reward + GAMMA * later
        return total, total

    _, returns = jax.lax.scan(back, jnp.zeros_like(rewards[0]), rewards * live, reverse=True)
    baseline = returns.sum(1, keepdims=True) / jnp.maximum(live.sum(1, keepdims=True), 1)
    return (returns - baseline) * live


def surrogate(s: pt.Scope, steps: Transition, weights: jax.Array) -> jax.Array:
    log_probs = jnp.take_along_axis(policy(s, steps.obs), steps.action[..., None], -1)
    return jnp.sum(weights * log_probs[..., 0])


def npg_step(key: jax.Array, params: pt.Params) -> tuple[pt.Params, dict]:
    """Moves along the natural gradient, by a KL divergence of about STEP_KL."""
    steps, live = play(key, lambda k, obs: jax.random.categorical(k, pt.apply(policy, params, obs)))
    weights = live / live.sum()
    _, grads = pt.value_and_grad(surrogate)(params, steps, weights * advantages(steps.reward, live))
    gradient, fisher = pt.ravel(grads), fisher_product(params, steps.obs, weights)
    direction, _ = jax.scipy.sparse.linalg.cg(
        lambda v: fisher(v) + DAMPING * v, gradient, maxiter=CG_STEPS
    )
    # Where every episode lasts to the end the gradient is zero, and 1e-8 keeps the step zero too.
    length = jnp.sqrt(2 * STEP_KL / (direction @ gradient + 1e-8))
    moved = pt.unravel(pt.ravel(params) + length * direction, params)
    report = {"score": (steps.reward * live).sum(0).mean(), "excess": pt.violations(moved, BOUNDS)}
    return pt.project(moved, BOUNDS), report


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--method", choices=["cem", "npg"], default="cem")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--iterations", type=int, default=60)
    parser.add_argument("--population", type=int, default=64, help="for cem")
    args = parser.parse_args(argv)
    if args.iterations < 1 or args.population < 8:
        parser.error("--iterations must be 1 or more, and --population 8 or more")
    init_key, train_key = jax.random.split(jax.random.key(args.seed))

    params = pt.init(policy, init_key, jnp.zeros(4))
    std = jnp.ones_like(pt.ravel(params))
    cem, npg = jax.jit(partial(cem_step, size=args.population)), jax.jit(npg_step)
    reports = []
    for i in (bar := tqdm(range(args.iterations), desc=args.method.upper())):
        key = jax.random.fold_in(train_key, i)
        if args.method == "cem":
            params, std, report = cem(key, params, std)
        else:
            params, report = npg(key, params)
        reports.append(report)
        bar.set_postfix(score=f"{report['score']:.0f}", refresh=False)

    for path, final in pt.violations(params, BOUNDS).items():
        worst = max(report["excess"][path] for report in reports)
        print(f"{path} out of bounds: up to {worst:.3f} before projection, {final:.3f} at the end")
    print(f"mean return: {env.evaluate(partial(jax.jit(greedy), params), args.seed):.1f}")


if __name__ == "__main__":
    main()
