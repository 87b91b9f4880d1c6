"""The operators, a file a family: how each reads from ATen and what it computes."""
