"""Whatever tiling is chosen or tuned for one card, its portable form suits every card."""

from itertools import product

import pytest

from fuseline.compiler.backends.cuda import decode_tiling, tiling
from fuseline.compiler.backends.cuda.attention_tiling import ranked_attention_tilings
from fuseline.compiler.backends.cuda.warpgroup_tiling import warpgroup_candidates
from fuseline.compiler.ops.attention import NO_WINDOW, Attention

SMALLEST = 99 * 1024


@pytest.mark.parametrize("bits", [0, 4, 8, tiling.FLOAT_BITS])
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
    op = Attention(NO_WINDOW, NO_WINDOW, 1, cached=False, safe=True)
    for sizes in product((8, 64, 72, 128, 200, 256), repeat=2):
        for x in ranked_attention_tilings(
            "sm_90", 132, itemsize, *sizes, 1, 1, 9, 9000, op=op, mapped=True
        ):
            assert x.portable().scratch <= SMALLEST and x.portable().split == 1
        shape = (*sizes, 1, 2, 16, 4096)
        x = decode_tiling.decode_attention_tiling(tiling.PORTABLE, 132, itemsize, *shape)
        assert x.scratch <= SMALLEST and x.cluster is None


@pytest.mark.parametrize(("itemsize", "bits"), list(product((2, 4), (0, 4, 8))))
def test_one_row(itemsize, bits):
    longest = decode_tiling.LONGEST_PORTABLE_ROW // itemsize
    for depth, units, span in product((64, longest, 3 * longest), (1, 4096, 262144), (1, 2)):
        sizes = itemsize, bits, depth, units, span
        x = decode_tiling.gemv_tiling(tiling.PORTABLE, 132, *sizes, spills=depth > longest)
        assert x.scratch <= SMALLEST
