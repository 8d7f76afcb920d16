"""Errors, paths, dtypes, tracing and shardings. All that differs between JAX versions is here."""
