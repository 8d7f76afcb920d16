"""Every public call that works on a tree, beside the plain line that it replaces.

Each call runs eagerly, on each form of tree that it takes, at two sizes a factor of ten apart.
The peer of `Params` and of a nested dict runs on a nested dict, and that of an NNX module on a
module. `table.py` has the calls, and `inputs.py` their arguments.
"""

import inspect
import itertools
from functools import partial

import jax
import numpy as np

from benchmarks.measure import Case, Contender
from benchmarks.report import PEER_OF, SIZES
from benchmarks.sweep.inputs import Inputs
from benchmarks.sweep.table import CALLS, GROWTH

_QUICK_LEAVES = 4
_serial_numbers = itertools.count()


def cases(args):
    for row in (*CALLS, *GROWTH):
        for size, factor in SIZES.items():
            make = partial(contender, row, row.size * factor, args.quick)
            contenders = {}
            for form in row.forms:
                peer_form = "NNX" if form == "NNX" else "dict"
                contenders[PEER_OF[form]] = partial(make, peer_form, is_ours=False)
                contenders[form] = partial(make, form, is_ours=True)
            yield Case(
                f"sweep/{row.name}/{size}",
                contenders,
                tolerance=1e-3,
                rounds=5,
                round_seconds=0.01,
                reads_memory=False,
            )


def contender(row, leaves, quick, form, is_ours):
    if quick:
        inputs = Inputs(form, _QUICK_LEAVES, "layer")
    else:
        # `jax.clear_caches` leaves paramtree's plans. With new paths, a first call finds none.
        inputs = Inputs(form, leaves, f"layer{next(_serial_numbers)}")
    line = row.ours if is_ours else row.peer
    given = arguments(line, inputs)

    def result(out):
        if is_ours and row.read is not None:
            inputs.out = out
            out = row.read(*arguments(row.read, inputs))
        # The forms differ in their containers, and have their numbers in the same order.
        found = jax.tree.leaves(row.compare(out))
        return [np.asarray(x) for x in found if not isinstance(x, str)]

    # The state starts as the arguments, so that they are ready before the clock starts.
    return Contender(lambda _: line(*given), given, result)


def arguments(line, inputs):
    """The attributes of `inputs` that the parameters of `line` name."""
    return [getattr(inputs, name) for name in inspect.signature(line).parameters]
