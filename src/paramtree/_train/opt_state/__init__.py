"""Work on an optimizer's state between steps: tuning it, resetting it, and carrying it over."""
