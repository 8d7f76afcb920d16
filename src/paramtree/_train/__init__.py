"""Training: optax transformations over the trainable leaves of a tree."""
