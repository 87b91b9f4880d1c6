"""The one list of cases that every target runs. Each file adds a family to it."""

from . import (
    attention,
    control_flow,
    conv,
    dynamic,
    edges,
    fusion,
    indexing,
    lookalikes,
    matmul,
    models,
    operators,
    ordering,
    pointwise,
    quantized,
    rows,
    state,
    writes,
)
from .case import CASES

__all__ = [
    "CASES",
    "attention",
    "control_flow",
    "conv",
    "dynamic",
    "edges",
    "fusion",
    "indexing",
    "lookalikes",
    "matmul",
    "models",
    "operators",
    "ordering",
    "pointwise",
    "quantized",
    "rows",
    "state",
    "writes",
]
