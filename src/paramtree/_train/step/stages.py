"""The course of a step, from a reduced gradient to the next state."""

from paramtree._exec.regroup import regroup
from paramtree._train.rules import ResolvedRules
from paramtree._train.step.commit import commit
from paramtree._train.step.prepare import prepare_gradient
from paramtree._train.step.update import update_rules
from paramtree._train.step.values import Prepared, Reduced, Report, StepState, Trained, Updates


def take_step(
    resolved: ResolvedRules, before: StepState, reduced: Reduced
) -> tuple[StepState, Report]:
    """Run stages 2 to 4 on the result of stage 1, which comes from a loss or from the user."""
    table = resolved.state_table(before.opt_state)
    old = Trained(regroup(resolved.trained, before.params), before.opt_state)
    prepared = prepare_gradient(resolved, old.params, reduced)

    # Stage 4 gets stage 3 as a function, because it may need it twice for a step that may be
    # dropped: once to check the result, and once to write it in place.
    def update(gradient: Prepared, old: Trained) -> Updates:
        return update_rules(resolved, table, old, gradient, reduced)

    return commit(resolved, table, before, old, reduced, prepared, update)
