"""One update of a whole actor-critic agent, written once for each library.

It is a step for two critics, a step for the actor, both with Adam and global clipping, and a
Polyak target. Every library starts from the same weights, and must then act and judge alike.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import paramtree as pt
from benchmarks import agent_models as models
from benchmarks import trees
from benchmarks.agent_models import ACTIONS, OBSERVATIONS
from benchmarks.measure import Case, Contender
from benchmarks.training import EPS, repeated
from benchmarks.updates import RATE, TAU

CLIP = 1.0
DISCOUNT = 0.99
# Results are compared after one update, and after a scan of this many in the quick mode. Over a
# hundred, rounding drives even the peers apart.
FEW = 2
SIZES = {"small": ((64, 64, 64), 64), "large": ((256, 256), 256)}  # Hidden layers, and batch.


class Batch(NamedTuple):
    observation: Any
    action: Any
    reward: Any
    following: Any


def value(critics, observation, action):
    return critics(jnp.concatenate([observation, action], axis=-1))


def aim(actor, targets, batch):
    first, second = value(targets, batch.following, jnp.tanh(actor(batch.following)))
    return batch.reward + DISCOUNT * jnp.minimum(first, second)


def critic_loss(critics, batch, y):
    return sum(jnp.mean((q - y) ** 2) for q in value(critics, batch.observation, batch.action))


def actor_loss(actor, critics, batch):
    action = jnp.tanh(actor(batch.observation))
    return -jnp.mean(jnp.minimum(*value(critics, batch.observation, action)))


def optax_optimizer():
    return optax.chain(optax.clip_by_global_norm(CLIP), optax.adam(RATE, eps=EPS))


def with_optax(nets):
    """The state, the update, and the way from a state to its three networks."""
    tx = optax_optimizer()

    def learn(loss, params, opt_state):
        updates, opt_state = tx.update(jax.grad(loss)(params), opt_state)
        return optax.apply_updates(params, updates), opt_state

    def update(state, batch):
        actor, critics, targets = state
        y = aim(nets.act(actor[0]), nets.judge(targets), batch)
        critics = learn(lambda p: critic_loss(nets.judge(p), batch, y), *critics)
        actor = learn(lambda p: actor_loss(nets.act(p), nets.judge(critics[0]), batch), *actor)
        return actor, critics, optax.incremental_update(critics[0], targets, TAU)

    actor, critics = ((params, tx.init(params)) for params in (nets.actor, nets.critics))
    state = actor, critics, jax.tree.map(jnp.copy, nets.critics)
    return state, update, lambda s: (nets.act(s[0][0]), nets.judge(s[1][0]), nets.judge(s[2]))


def with_paramtree(nets, form):
    opt = pt.Optimizer(pt.optim.adam(RATE, eps=EPS), clip_norm=CLIP)
    act = nets.act
    judge = nets.judge
    if not isinstance(nets.actor, pt.Params):
        act = viewed(act, nets.actor)
        judge = viewed(judge, nets.critics)
    improve_critics = opt.minimize(lambda p, batch, y: critic_loss(judge(p), batch, y), scope=False)
    improve_actor = opt.minimize(lambda p, b, q: actor_loss(act(p), judge(q), b), scope=False)

    def update(state, batch):
        actor, critics, targets = state
        critics, _ = improve_critics(critics, batch, aim(act(actor.params), judge(targets), batch))
        actor, _ = improve_actor(actor, batch, critics.params)
        return actor, critics, pt.polyak(targets, source=critics.params, tau=TAU)

    actor = form(nets.actor)
    critics = form(nets.critics)
    state = opt.init(actor), opt.init(critics), pt.clone(critics)
    return state, update, lambda s: (act(s[0].params), judge(s[1].params), judge(s[2]))


def viewed(bind, like):
    return lambda packed: bind(packed.to_tree(like))


def contender(call, state, result, batch, length):
    return Contender(lambda state: call(state, batch), state, None if length > FEW else result)


def jitted(library, optimizer, sizes, batch, length):
    state, update, networks = optimizer(library(sizes))
    call = jax.jit(repeated(update, length) if length else update, donate_argnums=0)
    result = jax.jit(lambda state: outputs(batch, *networks(state)))
    return contender(call, state, result, batch, length)


def outputs(batch, actor, critics, targets):
    """What the libraries must agree on. Each names and transposes the weights in its own way."""
    values = (value(pair, batch.observation, batch.action) for pair in (critics, targets))
    return [actor(batch.observation), *map(list, values)]


def with_nnx(sizes, batch, length):
    """Modules that change in place under NNX's own transforms."""
    from flax import nnx

    nets = models.nnx(sizes)

    def update(state, batch):
        actor, critics, targets, actor_opt, critic_opt = state
        y = aim(actor, targets, batch)
        critic_opt.update(critics, nnx.grad(critic_loss)(critics, batch, y))
        actor_opt.update(actor, nnx.grad(actor_loss)(actor, critics, batch))
        nnx.update(targets, optax.incremental_update(nnx.state(critics), nnx.state(targets), TAU))
        return state

    def updates(state, batch):
        def once(state):
            return update(state, batch)

        return nnx.scan(once, in_axes=nnx.Carry, out_axes=nnx.Carry, length=length)(state)

    call = nnx.jit(updates if length else update, donate_argnums=0)
    optimizers = (nnx.Optimizer(m, optax_optimizer(), wrt=nnx.Param) for m in nets[:2])
    targets = jax.tree.map(jnp.copy, nets.critics)
    state = nets.actor, nets.critics, targets, *optimizers
    result = nnx.jit(lambda state: outputs(batch, *state[:3]))
    return contender(call, state, result, batch, length)


def cases(args):
    packed, plain = (partial(with_paramtree, form=form) for form in (pt.pack, pt.Params))
    for size, (hidden, rows) in SIZES.items():
        hidden, rows = ((4,), 2) if args.quick else (hidden, rows)
        widths = OBSERVATIONS, ACTIONS, 1, OBSERVATIONS
        table = {name: (rows, n) for name, n in zip(Batch._fields, widths, strict=True)}
        batch = Batch(**{name: 16 * x for name, x in trees.on_device(table, 2).items()})
        for where, length in (("loop", 0), ("scan", FEW if args.quick else 100)):
            given = hidden, batch, length
            contenders = {
                "Flax Linen": partial(jitted, models.linen, with_optax, *given),
                "Flax NNX": partial(with_nnx, *given),
                "Equinox": partial(jitted, models.equinox, with_optax, *given),
                "Params": partial(jitted, models.scoped, plain, *given),
                "Packed": partial(jitted, models.scoped, packed, *given),
                "Linen on Packed": partial(jitted, models.linen, packed, *given),
                "NNX on Packed": partial(jitted, models.nnx, packed, *given),
            }
            # These ratios are near 1 and lead the manual, and 15 rounds leave them unsteady.
            rounds = 90 if size == "small" else 15
            yield Case(f"agent/{size}/{where}", contenders, tolerance=1e-4, rounds=rounds)
