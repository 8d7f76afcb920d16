"""Saving and loading trees, as safetensors files and Orbax directories."""
