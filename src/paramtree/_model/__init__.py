"""Models as functions of a `Scope`: creating their variables, running and differentiating them."""
