"""A few thin layers, as functions of a `Scope`.

Weights and scales are tagged `regularizable`. Biases and offsets are not.
"""

from paramtree.layers._basic import dense, dropout, embedding
from paramtree.layers._conv import conv, conv_transpose
from paramtree.layers._norm import batch_norm, instance_norm, layer_norm
from paramtree.layers._recurrent import gru, lstm, zero_state
from paramtree.layers._running_norm import running_norm

__all__ = [
    "batch_norm",
    "conv",
    "conv_transpose",
    "dense",
    "dropout",
    "embedding",
    "gru",
    "instance_norm",
    "layer_norm",
    "lstm",
    "running_norm",
    "zero_state",
]
