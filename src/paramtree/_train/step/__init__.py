"""One optimizer step, in four stages: reduce the gradient, prepare it, update each rule, commit.

`stages.py` runs them in turn, and `values.py` names what passes from each to the next.
"""
