"""Graph passes, in one explicit order.

Two more come free: the frontend folds constants as it reads, and a graph holds no dead code,
being only what its results depend on.
"""

from collections.abc import Callable

from fuseline.ir.graph import Graph
from fuseline.steps.common_subexpressions import merge_common_subexpressions
from fuseline.steps.fold_affine import fold_affine_into_weights
from fuseline.steps.sibling_projections import merge_sibling_projections
from fuseline.steps.split_reductions import split_long_reductions

STEPS: tuple[Callable[[Graph], None], ...] = (
    merge_common_subexpressions,
    fold_affine_into_weights,
    merge_sibling_projections,
    split_long_reductions,
)
