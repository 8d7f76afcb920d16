"""All that the library knows of Flax's trees. It never imports Flax."""

# An NNX variable keeps its array under this name, so that its paths end in it.
VALUE = "value"


def is_flax_filter(test: object) -> bool:
    """Whether `test` is a filter such as `nnx.Not(...)`, which expects variables and no arrays."""
    return type(test).__module__.startswith("flax.")
