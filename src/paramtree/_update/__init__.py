"""Whole-tree updates: copy, Polyak, averages, staleness, flat vectors, packing and bounds."""
