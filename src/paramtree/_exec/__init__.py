"""Running work on buffers."""
