"""Operators that PyTorch runs. Its modules need torch, and are imported only for such a step."""

# For a namespace of operators, the module whose import defines them.
PROVIDERS: dict[str, str] = {}
