import jax
import jax.numpy as jnp
import numpy as np
import pytest
import self_play

pytestmark = pytest.mark.optimized


def test_a_short_run_hardly_loses(capsys):
    self_play.main(["--updates", "600"])
    printed = capsys.readouterr()
    wins, losses = (float(line.split()[-1].rstrip("%")) for line in printed.out.splitlines())
    assert wins > 90
    assert losses < 3
    assert "600/600" in printed.err


def test_random_players_win_as_often_as_the_rules_say():
    """The first player wins 737 of 1,260 random games, and the second 363."""
    play = jax.jit(lambda key: self_play.play(key, *[self_play.at_random] * 2, 40_000)[0])
    results = np.asarray(play(jax.random.key(0))).reshape(-1, 2)
    np.testing.assert_allclose((results == 1).mean(0), [737 / 1260, 363 / 1260], atol=0.01)
    np.testing.assert_allclose((results == -1).mean(0), [363 / 1260, 737 / 1260], atol=0.01)


def test_a_finished_game_takes_no_more_moves():
    board = jnp.array([[1, 1, 0, -1, -1, 0, 0, 0, 0]])
    game = self_play.Game(board, jnp.zeros(1, int), jnp.zeros(1, bool))
    game = self_play.place(game, jnp.array([2]), 1, ~game.is_over)
    game = self_play.place(game, jnp.array([5]), -1, ~game.is_over)
    assert (game.result.tolist(), game.board[0, 5]) == ([1], 0)
