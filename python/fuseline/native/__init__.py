"""Devices, and building kernels for them."""

from fuseline import _native

__all__ = ["_native"]
