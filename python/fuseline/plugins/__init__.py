"""The registry that operators go through."""
