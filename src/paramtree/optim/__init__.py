"""optax's optimizers with optax's defaults, which run on whole buffers and can be tuned."""

from paramtree.optim._elementwise import elementwise
from paramtree.optim._optimizers import adam, adamw, piecewise_constant, rmsprop, sgd

__all__ = ["adam", "adamw", "elementwise", "piecewise_constant", "rmsprop", "sgd"]
