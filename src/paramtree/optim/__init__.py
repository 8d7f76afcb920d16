"""optax's optimizers with optax's defaults, which run on whole buffers and can be tuned."""

from paramtree.optim._elementwise import elementwise
from paramtree.optim._optimizers import adam, adamw, rmsprop, sgd
from paramtree.optim._schedules import piecewise_constant

__all__ = ["adam", "adamw", "elementwise", "piecewise_constant", "rmsprop", "sgd"]
