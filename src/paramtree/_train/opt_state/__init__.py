"""Optimizer state by path: reading it, resetting it, and carrying it over."""
