"""Whatever tiling is chosen or tuned for one card, its portable form suits every card."""

from itertools import product

import pytest

from fuseline.compiler.backends.cuda import decode_tiling, tiling
from fuseline.compiler.backends.cuda.attention_tiling import ranked_attention_tilings
from fuseline.compiler.backends.cuda.few_rows_tiling import RANGES, Work, few_rows_tiling
from fuseline.compiler.backends.cuda.strip_tiling import warp_tiling
from fuseline.compiler.backends.cuda.strips import LosslessStrips, ScaledStrips, Strips
from fuseline.compiler.backends.cuda.warpgroup_tiling import warpgroup_candidates
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ops.attention import NO_WINDOW, Attention
from fuseline.compiler.ops.weight_formats import FORMATS, BlockFormat

SMALLEST = 99 * 1024


@pytest.mark.parametrize("bits", [0, tiling.FLOAT_BITS])
def test_products(bits):
    candidates = [*tiling.gemm_candidates("sm_90", 512, 512, 8192, tiling.RING_BYTES, bits)]
    assert any(x.scratch > SMALLEST for x in candidates)
    for x in (x.portable() for x in candidates):
        assert x.scratch <= SMALLEST and x.split == 1 and x.stages >= 2
        step = 16 if bits == tiling.FLOAT_BITS else 32
        assert x.depth % (2 * step) == 0 and x.depth % (step * x.depth_warps) == 0


@pytest.mark.parametrize("rows", [17, 200, 20000])
def test_packed_products(rows):
    candidates = warpgroup_candidates(132, tiling.Problem(1, rows, 768, 3072))
    forms = {x.portable() for x in candidates}
    assert forms and all(x.scratch <= SMALLEST and x.stages >= 2 for x in forms)


@pytest.mark.parametrize("itemsize", [2, 4])
def test_attention(itemsize):
    op = Attention(NO_WINDOW, NO_WINDOW, 1, safe=True)
    for sizes in product((8, 64, 72, 128, 200, 256), repeat=2):
        for x in ranked_attention_tilings(
            "sm_90", 132, itemsize, *sizes, 1, 1, 9, 9000, op=op, mapped=True
        ):
            assert x.portable().scratch <= SMALLEST and x.portable().split == 1
        shape = (*sizes, 1, 16, 2, 16, 4096)
        x = decode_tiling.decode_attention_tiling(tiling.PORTABLE, 132, itemsize, *shape)
        assert x.scratch <= SMALLEST and x.cluster is None


@pytest.mark.parametrize("itemsize", [2, 4])
def test_one_row(itemsize):
    longest = decode_tiling.LONGEST_PORTABLE_ROW // itemsize
    for depth, units, span in product((64, longest, 3 * longest), (1, 4096, 262144), (1, 2)):
        sizes = itemsize, depth, units, span
        x = decode_tiling.gemv_tiling(tiling.PORTABLE, 132, *sizes, spills=depth > longest)
        assert x.scratch <= SMALLEST


def formats_that_must_agree(*sizes):
    yield Strips("", DType.BFLOAT16, *sizes), LosslessStrips("", DType.BFLOAT16, *sizes)
    yield (Strips("", DType.FLOAT32, *sizes),)
    for dtype, source in product((DType.FLOAT16, DType.FLOAT32), FORMATS.values()):
        yield (ScaledStrips("", dtype, *sizes, source, DType.FLOAT32),)
    yield (ScaledStrips("", DType.FLOAT16, *sizes, BlockFormat("int8", 16, "zero"), DType.FLOAT32),)


@pytest.mark.parametrize("arch", ["sm_80", tiling.PORTABLE, "sm_90"])
def test_a_few_rows_fit_and_sum_in_one_order(arch):
    for columns, depth, head in product((768, 6144, 24576), (64, 1024, 4096, 28672), (0, 3, 8, 24)):
        for formats in formats_that_must_agree(columns, depth):
            orders = set()
            for format, rows in product(formats, RANGES):
                work = Work(
                    format, columns // 16, head, 3, has_prologue=bool(head), is_gathered=False
                )
                x = few_rows_tiling(arch, 132, work, rows)
                assert x.scratch(work) <= tiling.shared_limit(arch)
                assert arch == "sm_90" or x.cluster(work) is None
                orders.add((min(x.warps, 8), x.parts))  # A prologue's team has 8 at most.
            assert len(orders) == 1
            assert warp_tiling(tiling.PORTABLE, 132, formats[0], 512).scratch <= SMALLEST
