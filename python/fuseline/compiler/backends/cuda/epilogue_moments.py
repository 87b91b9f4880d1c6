"""The moments that a norm needs, stored by the epilogue of the product that makes its input."""

from fuseline.compiler.backends.cuda.templates import (
    BAND_MOMENTS,
    PATCH_MOMENTS,
    NormalisingGemm,
    TiledGemm,
)
from fuseline.compiler.backends.cuda.warpgroup_tiling import WarpgroupTiling
from fuseline.compiler.backends.target import KernelConfig
from fuseline.compiler.fusion.group import Group, Store
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at
from fuseline.compiler.ir.graph import Loop, Template, Value
from fuseline.compiler.ir.index import Index
from fuseline.compiler.ir.operand import Operand, locate
from fuseline.compiler.ops.spatial_moments import PatchLoop, patch_of, patch_width

_LONGEST_EPILOGUE = 4  # operators between the product and the norm


def sources_of(rows: Value) -> list[Value]:
    """The templates whose epilogues could make these rows, the nearest first."""
    found, level = [], [locate(rows).base]
    for _ in range(_LONGEST_EPILOGUE + 1):
        level = [x for x in level if x.size == rows.size]
        found += [x for x in level if isinstance(x.op, Template)]
        level = [locate(y).base for x in level if isinstance(x.op, Loop) for y in x.inputs]
    return found


def band_of(tiles: KernelConfig | None, columns: Index) -> int:
    """Its width, or 0 unless the tiles store whole ones."""
    band = 4 * tiles.lanes(ix.upper(columns)) if isinstance(tiles, WarpgroupTiling) else 0
    return band if band and columns % band == 0 else 0


def stores_patches(tiles: KernelConfig | None, columns: Index, width: Index) -> bool:
    return isinstance(tiles, WarpgroupTiling) and tiles.lanes(ix.upper(columns)) % width == 0


def _absorb(group: Group, store: Store, rows: Operand, parts: Value, kind: str) -> bool:
    """Has the product that makes `rows` by `store` make their `parts` too, if it can."""
    root, (batch, m, n) = group.root, rows.value.axes
    taken = group.stores[-1].result in (BAND_MOMENTS, PATCH_MOMENTS)
    if not isinstance(root.op, TiledGemm) or taken or root.shape != rows.value.shape:
        return False
    tiles, (_, count, columns) = root.op.tiles, root.shape
    if kind == BAND_MOMENTS:
        width = columns // parts.shape[2]
        fits, place = band_of(tiles, columns) == width, at(parts, batch, m, n // width, 0)
    else:
        fits = stores_patches(tiles, columns, patch_width(parts, count, columns))
        place = patch_of(parts, count, columns, m, n)
    if not fits or store.target.offset(store.place.indices) != rows.offset:
        return False
    rounded = sc.rounded(store.value, store.target.dtype)
    group.stores.append(Store(place, rounded, result=kind))
    return True


def absorb_moments(groups: list[Group]) -> list[Group]:
    """Without the dispatches for moments that the epilogue before them can store."""
    writers = {store.target: (group, store) for group in groups for store in group.stores}
    absorbed = set()
    for group in groups:
        if isinstance(group.root.op, NormalisingGemm):
            rows, parts, kind = group.operand("a"), group.operand(BAND_MOMENTS).base, BAND_MOMENTS
        elif isinstance(group.root.op, PatchLoop):
            rows, parts, kind = locate(group.root.inputs[0]), group.root, PATCH_MOMENTS
        else:
            continue
        is_apart = parts in writers and writers[parts][0].writes() == [parts]
        if is_apart and rows.base in writers and _absorb(*writers[rows.base], rows, parts, kind):
            absorbed.add(writers[parts][0])
    return [group for group in groups if group not in absorbed]
