"""What the peers' lines need beyond JAX, optax, Flax and safetensors."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import safetensors.numpy


def by_path(tree):
    rows = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(keys, simple=True, separator="/"): x for keys, x in rows}


def nest(flat):
    """As `flax.traverse_util.unflatten_dict` does it."""
    nested = {}
    for path, x in flat.items():
        *scopes, name = path.split("/")
        node = nested
        for scope in scopes:
            node = node.setdefault(scope, {})
        node[name] = x
    return nested


def copy(tree):
    return jax.tree.map(jnp.copy, tree)


def stack(trees):
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def unstack(tree):
    leaves, treedef = jax.tree.flatten(tree)
    return [treedef.unflatten(row) for row in zip(*leaves, strict=True)]


def new_factors(key, tree, rank):
    weights = {path: x for path, x in by_path(tree).items() if x.ndim == 2}
    draw = jax.nn.initializers.lecun_normal()
    return {
        path: (draw(jax.random.fold_in(key, n), (len(w), rank)), jnp.zeros((rank, w.shape[1])))
        for n, (path, w) in enumerate(weights.items())
    }


def merged(tree, factors):
    """`factors` has a pair for some paths."""
    leaves = by_path(tree)
    for path, (a, b) in factors.items():
        leaves[path] += a @ b
    return jax.tree.structure(tree).unflatten(leaves.values())


def stats(x):
    return jnp.linalg.norm(x), x.mean(), x.min(), x.max(), jnp.sum(~jnp.isfinite(x))


def summary(tree):
    leaves = by_path(tree)
    lines = [f"{path} {x.shape} {x.dtype} {x.device} {x.nbytes}" for path, x in leaves.items()]
    return "\n".join([*lines, f"{sum(x.size for x in leaves.values()):,} elements"])


def slices(tree):
    edges = itertools.accumulate((x.size for x in jax.tree.leaves(tree)), initial=0)
    return [slice(start, stop) for start, stop in itertools.pairwise(edges)]


def save(file, tree):
    """Unlike `pt.save`, it computes no checksum and does not wait for the disk."""
    tensors = {path: np.asarray(x) for path, x in by_path(tree).items()}
    safetensors.numpy.save_file(tensors, file, {"note": "plain"})
    return tensors


def load(file, like):
    tensors = safetensors.numpy.load_file(file)
    return jax.tree.structure(like).unflatten(jax.device_put([tensors[p] for p in by_path(like)]))


def load_renamed(file, names):
    tensors = safetensors.numpy.load_file(file)
    return jax.device_put({path: tensors[name] for path, name in names.items()})


def metadata(file):
    with safetensors.safe_open(file, "numpy") as opened:
        return opened.metadata()


def steps(folder):
    return sorted(int(file.name) for file in folder.iterdir())


def step_of(tx):
    """A jitted `(params, opt_state, grads) -> (params, opt_state)`."""

    @jax.jit
    def step(params, opt_state, grads):
        updates, opt_state = tx.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    return step


def chain(leaves, x):
    """A loss through dense layers, whose biases and matrices alternate in `leaves`."""
    for b, w in zip(leaves[::2], leaves[1::2], strict=True):
        x = x @ w + b
    return x.sum()


def loss(tree, x):
    return chain(jax.tree.leaves(tree), x)
