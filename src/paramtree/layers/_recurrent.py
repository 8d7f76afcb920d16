"""One step of a recurrent cell, with the equations and the order of the gates of PyTorch."""

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from paramtree._base.arrays import as_array, broadcasts
from paramtree._base.axes import explicit_sharding, explicit_spec, unsplit
from paramtree._base.dtypes import is_floating
from paramtree._base.errors import ArgumentError
from paramtree._base.mapped import vary_like
from paramtree._base.paths import join
from paramtree._base.tracing import tracing
from paramtree._model.scope import Scope
from paramtree._tree.spec import Initializer
from paramtree.layers._basic import dense
from paramtree.layers._common import WEIGHTS, ZEROS, input_of, misuse


def gru(
    s: Scope,
    x: ArrayLike,
    h: ArrayLike,
    *,
    w_init: Initializer = WEIGHTS,
    b_init: Initializer = ZEROS,
    dtype: DTypeLike = jnp.float32,
) -> jax.Array:
    """One step of a gated recurrent unit. For a sequence, call it in a `lax.scan`.

    The dense layers `input` of `x` and `hidden` of `h` each give three parts, in this order:

        r = sigmoid(input_r + hidden_r)
        z = sigmoid(input_z + hidden_z)
        n = tanh(input_n + r * hidden_n)

    Args:
        s: The scope of the variables.
        x: The input, `(..., features)`.
        h: The state, `(..., size)`. It gives the cell its size.
        w_init: For `input/w` and `hidden/w`.
        b_init: For `input/b` and `hidden/b`.
        dtype: That of the variables.

    Returns:
        The next state, `(1 - z) * n + z * h`, in the dtype of `h`.

    Examples:
        >>> x, h = jnp.ones((5, 2)), jnp.zeros((5, 4))
        >>> params = pt.init(pt.layers.gru, jax.random.key(0), x, h)
        >>> params["input/w"].shape, pt.apply(pt.layers.gru, params, x, h).shape
        ((2, 12), (5, 4))
    """
    x = input_of(s, "gru", x)
    h = _state(s, "gru", "h", h, x)
    size = h.shape[-1]
    x_r, x_z, x_n = _gates(s / "input", x, 3, size, w_init, b_init, dtype)
    h_r, h_z, h_n = _gates(s / "hidden", h, 3, size, w_init, b_init, dtype)
    reset = jax.nn.sigmoid(x_r + h_r)
    keep = jax.nn.sigmoid(x_z + h_z)
    new: jax.Array = (1 - keep) * jnp.tanh(x_n + reset * h_n) + keep * h
    return new.astype(h.dtype)


def lstm(
    s: Scope,
    x: ArrayLike,
    state: tuple[ArrayLike, ArrayLike],
    *,
    w_init: Initializer = WEIGHTS,
    b_init: Initializer = ZEROS,
    dtype: DTypeLike = jnp.float32,
) -> tuple[jax.Array, jax.Array]:
    """One step of a long short-term memory. For a sequence, call it in a `lax.scan`.

    The sum of the dense layers `input` of `x` and `hidden` of `h` has the parts `i, f, g, o`:

        c = sigmoid(f) * c + sigmoid(i) * tanh(g)
        h = sigmoid(o) * tanh(c)

    Args:
        s: The scope of the variables.
        x: The input, `(..., features)`.
        state: The pair `(h, c)`, each `(..., size)`. It gives the cell its size.
        w_init: For `input/w` and `hidden/w`.
        b_init: For `input/b` and `hidden/b`.
        dtype: That of the variables.

    Returns:
        The next `(h, c)`, each in the dtype that it had.
    """
    x = input_of(s, "lstm", x)
    if not isinstance(state, (tuple, list)) or len(state) != 2:
        raise misuse(s, "lstm", "its state is a tuple (h, c) of two arrays. Start both at zero.")
    h, c = state
    h = _state(s, "lstm", "h", h, x)
    c = _state(s, "lstm", "c", c, x)
    if h.shape[-1] != c.shape[-1]:
        raise misuse(s, "lstm", f"h has shape {h.shape} and c {c.shape}, but they need one size.")
    size = h.shape[-1]
    of_input = _gates(s / "input", x, 4, size, w_init, b_init, dtype)
    of_hidden = _gates(s / "hidden", h, 4, size, w_init, b_init, dtype)
    i, f, g, o = map(jnp.add, of_input, of_hidden)
    cell = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
    hidden = jax.nn.sigmoid(o) * jnp.tanh(cell)
    return hidden.astype(h.dtype), cell.astype(c.dtype)


def _state(s: Scope, layer: str, name: str, value: ArrayLike, x: jax.Array) -> jax.Array:
    """One array of a cell's state, checked, with as many axes as `x`."""
    if value is None or isinstance(value, (tuple, list)):
        problem = f"{name} is one array, not a {type(value).__name__}."
        raise misuse(s, layer, f"{problem} Start with jnp.zeros((batch, size)).")
    state = as_array(join(s.path, name), value)
    if not is_floating(state.dtype):
        raise misuse(s, layer, f"{name} is {state.dtype}. Convert it with .astype(float).")
    if not x.ndim or not state.ndim or not broadcasts(state.shape[:-1], x.shape[:-1]):
        raise misuse(
            s,
            layer,
            f"x has shape {x.shape} and {name} {state.shape}, but they must be (..., features) and "
            "(..., size) with the same leading axes. Of a zero_state, take [0].",
        )
    return jnp.expand_dims(state, range(x.ndim - state.ndim))


def _gates(
    s: Scope,
    x: jax.Array,
    count: int,
    size: int,
    w_init: Initializer,
    b_init: Initializer,
    dtype: DTypeLike,
) -> list[jax.Array]:
    """One dense layer of `x`, cut into `count` parts of `size` features."""
    joined = dense(s, x, count * size, w_init=w_init, b_init=b_init, dtype=dtype)
    return jnp.split(unsplit(joined, 1), count, axis=-1)


def zero_state(
    x: ArrayLike, size: int, *, layers: int = 1, directions: int = 1, batch_axis: int = 0
) -> jax.Array:
    """A recurrent state of zeros, for the batch in `x`.

    Args:
        x: The input of the recurrent layer. Its values are not read.
        size: The size of one cell's state.
        layers: The number of cells on top of each other.
        directions: 2 for a bidirectional layer.
        batch_axis: The axis of `x` that is the batch.

    Returns:
        Zeros of shape `(layers * directions, batch, size)`, in the dtype of `x` and on its devices.
            For one `gru` or `lstm`, take `[0]`.
    """
    x = jnp.asarray(x)
    if not -x.ndim <= batch_axis < x.ndim or min(size, layers, directions) < 1:
        raise ArgumentError(
            f"zero_state needs sizes of 1 or more and an axis of x, which has shape {x.shape}, but "
            f"got size={size}, layers={layers}, directions={directions}, batch_axis={batch_axis}."
        )
    shape = (layers * directions, x.shape[batch_axis], size)
    if tracing():
        # The carry of a `scan` keeps its type, so it has to start split and varying as `x` is.
        zeros = vary_like(jnp.zeros(shape, x.dtype), x)
        split = explicit_sharding((None, explicit_spec(x)[batch_axis]), x)
        if split is not None:
            zeros = jax.sharding.reshard(zeros, split)
        return zeros
    sharding = x.sharding if x.committed else None
    if isinstance(sharding, NamedSharding):
        entries = (*sharding.spec, *[None] * x.ndim)  # A spec may leave out its last axes.
        sharding = sharding.update(spec=PartitionSpec(None, entries[batch_axis % x.ndim]))
    return jnp.zeros(shape, x.dtype, device=sharding)
