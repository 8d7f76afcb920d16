"""Trees as vectors: sums, products, norms and noise."""
