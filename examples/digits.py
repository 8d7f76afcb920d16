"""A convolutional network on scikit-learn's digits, with three optimizers and averaged weights."""

import argparse
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import tqdm

import paramtree as pt

BATCH, MICROBATCHES, DROPOUT = 64, 2, 0.3

Batch = tuple[np.ndarray, np.ndarray]  # Images and labels.


def network(s: pt.Scope, x: jax.Array, mode: str, key: jax.Array | None = None) -> jax.Array:
    for i, (features, strides) in enumerate([(16, 1), (32, 2), (32, 1)], 1):
        block = s / f"block{i}"
        # Batch norm subtracts the mean, so a bias would have no effect.
        x = pt.layers.conv(block / "conv", x, features, 3, strides=strides, use_bias=False)
        x = block.watch("out", jax.nn.relu(pt.layers.batch_norm(block / "norm", x, mode=mode)))
    x = pt.layers.dropout(key, x.reshape(len(x), -1), DROPOUT if mode == "train" else 0)
    return s.watch("head/out", pt.layers.dense(s / "head", x, 10))


def loss(s: pt.Scope, batch: Batch, key: jax.Array) -> jax.Array:
    images, labels = batch
    logits = network(s, images, "train", key)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def batches(rng: np.random.Generator, data: Batch) -> list[Batch]:
    """One shuffled epoch. It leaves out the last, short batch, which would compile again."""
    images, labels = data
    order = rng.permutation(len(labels))[: len(labels) // BATCH * BATCH]
    return [(images[rows], labels[rows]) for rows in order.reshape(-1, BATCH)]


@jax.jit
def finetune(params: pt.Params, images: jax.Array) -> pt.Params:
    """Fold one batch into the batch-norm statistics. The weights stay as they are."""
    return params.set(pt.run(network, params, images, "finetune").state)


@jax.jit
def accuracy(params: pt.Params, data: Batch) -> jax.Array:
    images, labels = data
    return jnp.mean(pt.apply(network, params, images, "eval").argmax(-1) == labels)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--epochs", type=int, default=30)
    args = parser.parse_args(argv)
    if args.epochs < 1:
        parser.error("--epochs must be 1 or more")
    rng = np.random.default_rng(args.seed)
    init_key, dropout_key, probe_key = jax.random.split(jax.random.key(args.seed), 3)

    digits = load_digits()
    images, labels = (digits.images[..., None] / 16).astype(np.float32), digits.target
    # The split is the same for every seed, and only the last lines look at the held-out part.
    split = train_test_split(range(len(labels)), test_size=0.25, stratify=labels, random_state=0)
    train, held_out = [(images[rows], labels[rows]) for rows in split]

    cosine = partial(optax.cosine_decay_schedule, decay_steps=args.epochs * len(train[1]) // BATCH)
    opt = pt.Optimizer(
        {
            "*/conv": pt.optim.sgd(cosine(0.05), momentum=0.9),
            # The running statistics are under "*/norm" too, but no optimizer touches state.
            "*/norm": pt.optim.rmsprop(cosine(3e-3)),
            "head": pt.optim.adam(cosine(3e-3)),
        }
    )
    state = opt.init(pt.init(network, init_key, images[:1], "eval"))
    learn = opt.minimize(loss, microbatches=MICROBATCHES, donate=True)
    average = pt.MovingAverage.of(state.params, 0.99, where=pt.tagged("trainable"))

    for _ in (bar := tqdm(range(args.epochs), desc="digits")):
        for batch in batches(rng, train):
            state, result = learn(state, batch, jax.random.fold_in(dropout_key, state.step))
            average = average.update(state.params, donate=True)
        bar.set_postfix(loss=f"{result.loss:.4f}", refresh=False)

    _, grads = jax.jit(partial(pt.probe, loss))(state.params, batch, probe_key)
    print("norm of the loss's gradient at each layer's output:")
    for path, grad in grads.items():
        print(f"  {path:<12}{np.linalg.norm(grad):.2e}")

    # The running statistics belong to the last weights, so the averaged ones need their own.
    # With the counts at zero, the first batch replaces the old statistics.
    averaged = pt.map(jnp.zeros_like, average.value, where="*/norm/count")
    for batch_images, _ in batches(rng, train):
        averaged = finetune(averaged, batch_images)

    print(f"last weights, for comparison: {accuracy(state.params, held_out):.4f}")
    print(f"accuracy: {accuracy(averaged, held_out):.4f}")


if __name__ == "__main__":
    main()
