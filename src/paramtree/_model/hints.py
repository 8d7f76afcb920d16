"""Notes on errors that come from a user's loss, or from JAX within it.

Python, JAX and other libraries raise these errors, so often only their text shows the cause. A
wrong guess costs only a note: the error itself always goes on as it is.
"""

import re
import traceback

from paramtree._model.changes import KEEP_IT_IN_THE_TREE
from paramtree._model.loss_result import PASS_SCOPE_FALSE
from paramtree._model.scope import Scope
from paramtree._tree import flax

# What Python says to `params / "name"`.
_DIVIDED_BY_A_NAME = re.compile(r"for /: .* and 'str'")
# The traceback of a loss starts with `Loss._on_scope`, `call` and the loss itself.
_FRAMES_UP_TO_THE_LOSS = 3


def note_if_scope_wanted(error: TypeError) -> None:
    """For a loss that was given the parameters, and seems to have used them as a scope."""
    text = str(error)
    if "Scope" in text or _DIVIDED_BY_A_NAME.search(text):
        error.add_note("Under scope=False the loss gets the parameters, and no pt.Scope.")


def note_if_tree_wanted(error: Exception) -> None:
    """For a loss that was given a scope, never used it as one, and seems to have failed on it."""
    scopes_by_frame = [
        [x for x in frame.f_locals.values() if type(x) is Scope]
        for frame, _ in traceback.walk_tb(error.__traceback__)
    ]
    if any(scope._frame.is_used for scopes in scopes_by_frame for scope in scopes):
        return
    was_passed_on = any(scopes_by_frame[_FRAMES_UP_TO_THE_LOSS:])
    if was_passed_on or "Scope" in str(error):
        error.add_note(f"The loss was called with a pt.Scope. {PASS_SCOPE_FALSE}")


def note_in_gradient(error: Exception) -> None:
    """For an error that was raised while a loss was differentiated."""
    if type(error).__name__ == "ShardingTypeError":  # JAX does not export this class.
        error.add_note(
            "On Explicit mesh axes the parameters must be on the mesh too: see "
            "pt.sharding.place. Your own contractions over a split axis need out_sharding=."
        )
    if flax.is_from_another_trace(error):
        error.add_note(f"If the loss uses a module from outside: {KEEP_IT_IN_THE_TREE}")
