"""Calls flat programs. It needs NumPy alone: only `fallback` and `transfer` import torch."""
