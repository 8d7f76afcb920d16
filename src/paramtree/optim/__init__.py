"""optax's optimizers with optax's defaults, which run on whole buffers and can be tuned."""

from paramtree.optim._optimizers import adam, adamw, rmsprop, sgd
from paramtree.optim._schedules import piecewise_constant
from paramtree.optim._transforms import elementwise

__all__ = ["adam", "adamw", "elementwise", "piecewise_constant", "rmsprop", "sgd"]
