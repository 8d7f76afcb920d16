"""paramtree: the parameter layer for JAX programs."""

import sys as _sys

from paramtree import _pickles, initializers, layers, lowrank, optim, sharding
from paramtree._base.errors import (
    ArgumentError,
    ArgumentTypeError,
    DonationError,
    FileAccessError,
    FileFormatError,
    MissingExtraError,
    MissingFileError,
    NonFiniteError,
    OutOfRangeError,
    ParamtreeError,
    PathError,
    PlacementError,
    ScopeError,
    SelectorError,
    StructureError,
    WaitTimeoutError,
)
from paramtree._inspect.difference import Diff, diff
from paramtree._inspect.statistics import Stats, check_finite, stats
from paramtree._inspect.summary import Summary, summary
from paramtree._layout.selectors import Selector, match, tagged
from paramtree._math.combine import combine
from paramtree._math.noise import random_like
from paramtree._math.reductions import dot, norm
from paramtree._model.gradients import probe, value_and_grad
from paramtree._model.materialize import materialize
from paramtree._model.result import Result
from paramtree._model.running import apply, init, run, specs
from paramtree._model.scope import Scope
from paramtree._storage.checkpoints import Checkpoints
from paramtree._storage.conversion import Conversion
from paramtree._storage.loading import load, metadata
from paramtree._storage.saving import save
from paramtree._train.optimizer import Optimizer
from paramtree._train.state import TrainState
from paramtree._tree.find import find
from paramtree._tree.leafwise import map
from paramtree._tree.params import Packed, Params, merge
from paramtree._tree.spec import Spec
from paramtree._tree.stacking import stack, stack_layers, unstack, unstack_layers
from paramtree._update.average import MovingAverage
from paramtree._update.bounds import project, violations
from paramtree._update.clone import clone
from paramtree._update.delayed import Delayed
from paramtree._update.members import put, take
from paramtree._update.packing import pack, unpack
from paramtree._update.store import Store
from paramtree._update.targets import copy, polyak
from paramtree._update.vectors import ravel, ravel_index, unravel

__version__ = "0.4.0"

__all__ = [
    "ArgumentError",
    "ArgumentTypeError",
    "Checkpoints",
    "Conversion",
    "Delayed",
    "Diff",
    "DonationError",
    "FileAccessError",
    "FileFormatError",
    "MissingExtraError",
    "MissingFileError",
    "MovingAverage",
    "NonFiniteError",
    "Optimizer",
    "OutOfRangeError",
    "Packed",
    "Params",
    "ParamtreeError",
    "PathError",
    "PlacementError",
    "Result",
    "Scope",
    "ScopeError",
    "Selector",
    "SelectorError",
    "Spec",
    "Stats",
    "Store",
    "StructureError",
    "Summary",
    "TrainState",
    "WaitTimeoutError",
    "apply",
    "check_finite",
    "clone",
    "combine",
    "copy",
    "diff",
    "dot",
    "find",
    "init",
    "initializers",
    "layers",
    "load",
    "lowrank",
    "map",
    "match",
    "materialize",
    "merge",
    "metadata",
    "norm",
    "optim",
    "pack",
    "polyak",
    "probe",
    "project",
    "put",
    "random_like",
    "ravel",
    "ravel_index",
    "run",
    "save",
    "sharding",
    "specs",
    "stack",
    "stack_layers",
    "stats",
    "summary",
    "tagged",
    "take",
    "unpack",
    "unravel",
    "unstack",
    "unstack_layers",
    "value_and_grad",
    "violations",
]

_pickles.settle_names([_sys.modules[__name__], layers, lowrank, optim, sharding])
