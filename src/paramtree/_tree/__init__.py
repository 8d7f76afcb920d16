"""Paths, selectors, the two tree types, pairing and dispatch. Imports nothing else of paramtree."""
