"""Graph passes, in one explicit order.

Two more come free: the frontend folds constants as it imports, and a graph holds no dead code,
being only what its results depend on.
"""

from collections.abc import Callable, Mapping
from functools import partial

from fuseline.compiler.ir.graph import Graph
from fuseline.compiler.ir.text import dump
from fuseline.compiler.ir.verify import verify
from fuseline.compiler.ops.weight_formats import BlockFormat
from fuseline.compiler.passes.attention_scales import fold_scales_into_attention
from fuseline.compiler.passes.common_subexpressions import merge_common_subexpressions
from fuseline.compiler.passes.fold_affine import fold_affine_into_weights
from fuseline.compiler.passes.given_codes import keep_given_codes
from fuseline.compiler.passes.patches import settle_patches
from fuseline.compiler.passes.quantize import quantize_weights
from fuseline.compiler.passes.rotary_embeddings import fold_rotary_embeddings
from fuseline.compiler.passes.sibling_projections import merge_sibling_projections
from fuseline.compiler.passes.split_reductions import split_long_reductions
from fuseline.compiler.passes.written_attention import fuse_written_attention

Pass = Callable[[Graph], None]


def built_in_passes(quantize: BlockFormat | None, fp8_products: bool = False) -> dict[str, Pass]:
    plain = (
        merge_common_subexpressions,
        fold_affine_into_weights,
        merge_sibling_projections,
        fuse_written_attention,
        fold_scales_into_attention,
        split_long_reductions,
    )
    passes: dict[str, Pass] = {each.__name__: each for each in plain}
    rounding = partial(quantize_weights, format=quantize, fp8_products=fp8_products, tied={})
    return passes | {"quantize_weights": rounding}


def run_passes(graph: Graph, passes: Mapping[str, Pass]) -> None:
    settle_patches(graph)
    keep_given_codes(graph)
    _checkpoint(graph, "capture")
    for name, run in passes.items():
        run(graph)
        _checkpoint(graph, name)


def run_late_passes(graph: Graph) -> None:
    """Those that gain too little to keep methods from sharing one form of a weight."""
    fold_rotary_embeddings(graph)
    _checkpoint(graph, fold_rotary_embeddings.__name__)


def _checkpoint(graph: Graph, stage: str) -> None:
    verify(graph, stage)
    dump(f"after {stage}", graph)
