"""Members of a stack, conditions and targets in one tree, beside jitted `jax.tree.map` lines."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

import paramtree as pt
from benchmarks import trees
from benchmarks.measure import Case, Contender
from benchmarks.updates import TAU

MEMBERS = 256
SCANNED = 100  # The rounds in one scan.
WIDTHS = {"narrow": 16, "wide": 64}  # Of a policy's 100 layers.
FORMS = {
    "tree.map": lambda leaves, batch_ndim=0: pt.Params(leaves).to_nested(),
    "Params": lambda leaves, batch_ndim=0: pt.Params(leaves),
    "Packed": pt.pack,
}


def plain_take(stack, index):
    return jax.tree.map(lambda x: x[index], stack)


def plain_put(stack, index, members):
    return jax.tree.map(lambda x, new: x.at[index].set(new), stack, members)


def stack_of(table, form, n, seed=0):
    stacked = {path: (n, *shape) for path, shape in table.items()}
    return FORMS[form](trees.on_device(stacked, seed), batch_ndim=1)


def compiled_calls(form):
    """`put` and `take`, as a Python loop calls them."""
    if form == "tree.map":
        return jax.jit(plain_put, donate_argnums=0), jax.jit(plain_take)
    return partial(pt.put, donate=True), pt.take


def league(table, n, form):
    """Put the learner into the next slot of a pool, and take an opponent."""
    put, take = compiled_calls(form)
    learner = FORMS[form](trees.on_device(table, 1))

    def step(state):
        t, pool, _ = state
        pool = put(pool, t % n, learner)
        return t + 1, pool, take(pool, (7 * t + 1) % n)

    return Contender(step, (0, stack_of(table, form, n), None))


def scanned_league(table, n, form):
    """The same in a scan. Each opponent is the next one to be put, so that none goes unused."""
    put, take = (plain_put, plain_take) if form == "tree.map" else (pt.put, pt.take)

    def one_round(state, t):
        pool, member = state
        pool = put(pool, t % n, member)
        return (pool, take(pool, (7 * t + 1) % n)), None

    @partial(jax.jit, donate_argnums=0)
    def step(state):
        state, _ = jax.lax.scan(one_round, state, jnp.arange(SCANNED))
        return state

    return Contender(step, (stack_of(table, form, n), FORMS[form](trees.on_device(table, 1))))


def selection(table, n, form):
    """A quarter of a population become copies of another quarter."""
    put, take = compiled_calls(form)
    weak, strong, *_ = jnp.asarray(np.random.default_rng(0).permutation(n).reshape(4, -1))
    return Contender(lambda stack: put(stack, weak, take(stack, strong)), stack_of(table, form, n))


def condition(table, n, form):
    """Copy the members whose flag is set."""
    source = stack_of(table, form, n, seed=1)
    flags = jnp.arange(n) % 3 == 0

    @partial(jax.jit, donate_argnums=0)
    def plain(target, source, when):
        return jax.tree.map(lambda old, new: jnp.where(when, new.T, old.T).T, target, source)

    copy = plain if form == "tree.map" else partial(pt.copy, donate=True)
    return Contender(lambda x: copy(x, source=source, when=flags), stack_of(table, form, n))


def scopes(table, form):
    """Polyak from one scope of a tree to another."""
    both = {f"{scope}/{path}": shape for scope in ("q", "target") for path, shape in table.items()}

    @partial(jax.jit, donate_argnums=0)
    def plain(tree):
        return tree | {"target": optax.incremental_update(tree["q"], tree["target"], TAU)}

    ours = partial(pt.polyak, scopes={"target": "q"}, tau=TAU, donate=True)
    return Contender(plain if form == "tree.map" else ours, FORMS[form](trees.on_device(both, 0)))


def cases(args):
    for size, width in WIDTHS.items():
        table = trees.mlp("l", [4] * 3 if args.quick else [width] * 101)
        n = 8 if args.quick else MEMBERS
        works = {
            "league/loop": partial(league, table, n),
            "league/scan": partial(scanned_league, table, n),
            "select": partial(selection, table, min(n, 32)),
            "when": partial(condition, table, min(n, 32)),
            "scopes": partial(scopes, table),
        }
        for name, work in works.items():
            yield Case(f"{name}/{size}", {form: partial(work, form) for form in FORMS})
