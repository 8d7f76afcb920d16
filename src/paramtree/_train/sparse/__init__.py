"""`minimize(sparse=)`: the ordinary step, on the rows of tables that the loss has looked up."""
