"""Tic-tac-toe by self-play, against opponents drawn from a pool of the agent's past selves."""

import argparse
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

import paramtree as pt

POOL, SAVE_EVERY = 32, 50
OPPONENTS, GAMES = 8, 32  # For each update, and for each opponent.
SLIPS = 0.25  # How often an opponent moves at random, so that the agent meets every position.
ENTROPY_COEF = 0.2  # With far less, the policy settles before it has found every defence.
CELLS = np.arange(9).reshape(3, 3)
LINES = np.array([*CELLS, *CELLS.T, CELLS.diagonal(), np.fliplr(CELLS).diagonal()])


class Game(NamedTuple):
    board: jax.Array  # 1 for the agent's marks, and -1 for the opponent's.
    result: jax.Array  # The mark that has won, or 0.
    is_over: jax.Array


def network(s: pt.Scope, board: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The log-probability of each move, and the value, for the player whose marks are 1."""
    h = jnp.concatenate([board == mark for mark in (1, 0, -1)], -1).astype(float)
    for name in ("fc1", "fc2"):
        h = jax.nn.relu(pt.layers.dense(s / name, h, 128))
    logits = pt.layers.dense(s / "policy", h, 9, w_init=pt.initializers.zeros())
    value = pt.layers.dense(s / "value", h, 1)[..., 0]
    return jax.nn.log_softmax(jnp.where(board == 0, logits, -1e9)), value


def at_random(key: jax.Array, board: jax.Array) -> jax.Array:
    return jax.random.categorical(key, jnp.where(board == 0, 0.0, -1e9))


def by_policy(params: pt.Packed, slips: float, key: jax.Array, board: jax.Array) -> jax.Array:
    policy_key, random_key, slip_key = jax.random.split(key, 3)
    log_probs, _ = pt.apply(network, params, board)
    move = jax.random.categorical(policy_key, log_probs)
    has_slipped = jax.random.bernoulli(slip_key, slips, move.shape)
    return jnp.where(has_slipped, at_random(random_key, board), move)


def place(game: Game, move: jax.Array, mark: int, when: jax.Array) -> Game:
    board = game.board + mark * jax.nn.one_hot(move, 9, dtype=int)
    has_won = (board[:, LINES] == mark).all(-1).any(-1)
    moved = Game(board, mark * has_won, has_won | (board != 0).all(-1))
    return pt.copy(game, source=moved, when=when)


def play(key: jax.Array, agent, opponent, n: int):
    """The results of `n` games, and the agent's turns. A player is `player(key, boards)`."""

    def turn(game, key):
        agent_key, opponent_key = jax.random.split(key)
        move = agent(agent_key, game.board)
        after = place(game, move, 1, ~game.is_over)
        after = place(after, opponent(opponent_key, -after.board), -1, ~after.is_over)
        return after, (game, move)

    opening_key, turns_key = jax.random.split(key)
    game = Game(jnp.zeros((n, 9), int), jnp.zeros(n, int), jnp.zeros(n, bool))
    game = place(game, opponent(opening_key, game.board), -1, when=jnp.arange(n) % 2 == 1)
    game, turns = jax.lax.scan(turn, game, jax.random.split(turns_key, 5))
    return game.result, turns


def loss(s: pt.Scope, results: jax.Array, games: Game, moves: jax.Array) -> jax.Array:
    """Policy gradient with a learned baseline. `games` has an opponent, a turn and a game axis."""
    log_probs, value = network(s, games.board)
    advantage = results[:, None] - value
    chosen = jnp.take_along_axis(log_probs, moves[..., None], -1)[..., 0]
    entropy = -(jnp.exp(log_probs) * log_probs).sum(-1)
    each = advantage**2 - jax.lax.stop_gradient(advantage) * chosen - ENTROPY_COEF * entropy
    return jnp.mean(each, where=~games.is_over)


def train(key: jax.Array, updates: int, bar: tqdm) -> pt.Packed:
    opt = pt.Optimizer(pt.optim.adam(2e-3), clip_norm=1.0)
    learn = opt.minimize(loss)

    def update(t, carry):
        state, pool = carry
        draw_key, play_key = jax.random.split(jax.random.fold_in(key, t))
        drawn = pt.take(pool, jax.random.randint(draw_key, (OPPONENTS,), 0, POOL))

        def match(key, opponent):
            agent = partial(by_policy, state.params, 0.0)
            return play(key, agent, partial(by_policy, opponent, SLIPS), GAMES)

        results, turns = jax.vmap(match)(jax.random.split(play_key, OPPONENTS), drawn)
        state, _ = learn(state, results, *turns)
        # The slot that is filling holds the newest self, and the others keep earlier ones.
        pool = pt.put(pool, t // SAVE_EVERY % POOL, state.params)
        jax.debug.callback(lambda: bar.update())
        return state, pool

    params = pt.pack(pt.init(network, key, jnp.zeros(9, int)))
    state, _ = jax.lax.fori_loop(0, updates, update, (opt.init(params), pt.stack([params] * POOL)))
    return state.params


@jax.jit
def against_random(key: jax.Array, params: pt.Packed) -> jax.Array:
    def greedy(key, board):
        log_probs, _ = pt.apply(network, params, board)
        return log_probs.argmax(-1)

    results, _ = play(key, greedy, at_random, 20_000)
    return results


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--updates", type=int, default=2000, help=f"of {OPPONENTS * GAMES} games")
    args = parser.parse_args(argv)
    if args.updates < 1:
        parser.error("--updates must be 1 or more")

    train_key, test_key = jax.random.split(jax.random.key(args.seed))
    with tqdm(total=args.updates, desc="self-play") as bar:
        params = jax.jit(partial(train, updates=args.updates, bar=bar))(train_key)
        jax.effects_barrier()  # Wait for the loop, which updates the bar.
    results = against_random(test_key, params)
    print(f"wins against a random player: {jnp.mean(results == 1):.1%}")
    print(f"losses against a random player: {jnp.mean(results == -1):.1%}")


if __name__ == "__main__":
    main()
