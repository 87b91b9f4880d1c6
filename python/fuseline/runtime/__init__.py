"""Loads and runs flat programs. Importing this loads neither torch nor a GPU library."""

from fuseline.runtime.device import Device, build_module, cpu_arch, devices, resolve_device
from fuseline.runtime.program import Program, load
from fuseline.runtime.report import Report
from fuseline.runtime.results import Record

__all__ = [
    "Device",
    "Program",
    "Record",
    "Report",
    "build_module",
    "cpu_arch",
    "devices",
    "load",
    "resolve_device",
]
