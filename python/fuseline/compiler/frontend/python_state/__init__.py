"""The Python state of a model: what a call changes, and whether a later call depends on it."""
