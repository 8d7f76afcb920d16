"""`Params`, `Packed` and `Spec`, and any pytree seen by path."""
