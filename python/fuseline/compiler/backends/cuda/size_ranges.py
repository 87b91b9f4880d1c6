"""Where rows are dynamic, a template has tiles for each range of them, on the same operands."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

from fuseline.compiler.backends.cuda.attention import FlashAttention, suit_copy_engine
from fuseline.compiler.backends.cuda.attention_tiling import Tiling, ranked_attention_tilings
from fuseline.compiler.backends.cuda.few_rows import FewRowsGemm
from fuseline.compiler.backends.cuda.few_rows_tiling import RANGES
from fuseline.compiler.backends.cuda.strip_gemm import StripGemm
from fuseline.compiler.backends.cuda.strip_tiling import strip_tiling
from fuseline.compiler.backends.cuda.templates import NormalisingGemm, TiledGemm
from fuseline.compiler.backends.cuda.tiling import GemmTiling, Problem, ranked_gemm_tilings
from fuseline.compiler.backends.cuda.warpgroup_tiling import ranked_warpgroup_tilings
from fuseline.compiler.backends.kernel_selection import bounds
from fuseline.compiler.fusion.group import Group
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir.graph import Op
from fuseline.compiler.ir.index import Index

_ENDS = (16, 64, 128, 256, 512, 1024, 4096)  # of ranges of rows

Choose = Callable[[int], Any]  # tiles, for so many rows


def _of_product(group: Group, op: TiledGemm, arch: str, units: int) -> Choose:
    (batches, _, columns), own = bounds(*group.root.shape), op.tiles
    depths = (x.value.shape[2] for x in group.operands if x.name in ("a", "a_rest"))

    def choose(rows: int, depth: int = sum(bounds(*depths))) -> Any:
        problem = Problem(batches, rows, columns, depth, group.operand("a").is_padded)
        if isinstance(own, GemmTiling):
            return ranked_gemm_tilings(arch, units, problem, own.bits)[0]
        ranked = ranked_warpgroup_tilings(units, problem)
        return next((x for x in ranked if x.lanes(columns) == own.lanes(columns)), own)

    return choose


def _alike(a: Tiling, b: Tiling) -> bool:
    return a.order == b.order and a.portable().order == b.portable().order


def _of_attention(group: Group, own: FlashAttention, arch: str, units: int) -> Choose:
    """Over a cache, a token has the same bits however a prompt is cut up."""
    op = own.attention
    q, k, v = (group.operand(name).value for name in "qkv")
    _, heads, longest, head, value = bounds(*q.shape, v.shape[3])
    mapped = suit_copy_engine(group.operands)

    def choose(rows: int) -> Any:
        queries = min(rows, longest)
        keys = queries if op.cached or k.shape[2] == q.shape[2] else ix.upper(k.shape[2])
        sizes = rows // queries, heads, queries, keys
        kind = q.dtype.itemsize, head, value
        ranked = ranked_attention_tilings(arch, units, *kind, *sizes, op=op, mapped=mapped)
        return next((x for x in ranked if not op.cached or _alike(x, own.tiles)), own.tiles)

    return choose


def by_size(group: Group, arch: str, units: int) -> list[tuple[Index, Group]]:
    """The tiles that it has serve the largest. Those of a folded norm serve all."""
    root, op = group.root, group.root.op
    folds = isinstance(op, NormalisingGemm) or any(store.result for store in group.stores)
    if isinstance(op, FewRowsGemm) and not op.gathered:
        rows = root.shape[1]
        ends = [n for n in RANGES if ix.lower(rows) <= n <= op.rows]
        return _guarded(group, rows, [(n, replace(op, rows=n)) for n in ends])
    choose: Choose
    if isinstance(op, StripGemm):
        rows, choose = root.shape[1], partial(strip_tiling, arch, units, op.format, op.in_fp8)
    elif isinstance(op, TiledGemm) and not folds:
        rows, choose = root.shape[1], _of_product(group, op, arch, units)
    elif isinstance(op, FlashAttention):
        rows, choose = (
            root.shape[0] * root.shape[1],
            _of_attention(group, op, arch, units),
        )
    else:
        return [(1, group)]
    ends = [n for n in _ENDS if ix.lower(rows) <= n <= ix.upper(rows) // 2]
    ranges = [*((n, choose(n)) for n in ends), (ix.upper(rows), op.tiles)]
    tiled: Any = op
    return _guarded(group, rows, [(n, replace(tiled, tiles=tiles)) for n, tiles in ranges])


def _guarded(group: Group, rows: Index, ranges: list[tuple[int, Op]]) -> list[tuple[Index, Group]]:
    """Each template serves the rows up to its number."""
    forms, start = [], -1
    for op, alike in groupby(ranges, lambda x: x[1]):
        end = max(n for n, _ in alike)
        guard = ix.minimum(ix.minimum(rows - start, end + 1 - rows), 1)
        forms.append((guard, replace(group, root=replace(group.root, op=op))))
        start = end
    return forms if forms[1:] else [(1, group)]
