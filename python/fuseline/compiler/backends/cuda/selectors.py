"""Which of CUDA's templates, or which library, an operation takes, and what else it could."""

from dataclasses import replace

from fuseline.compiler.backends.cuda import libraries
from fuseline.compiler.backends.cuda.attention import FlashAttention, suit_copy_engine
from fuseline.compiler.backends.cuda.attention_tiling import Tiling, ranked_attention_tilings
from fuseline.compiler.backends.cuda.decode import select_decode_attention, select_gemv
from fuseline.compiler.backends.cuda.depthwise import (
    DepthwiseTiling,
    depthwise_tiling,
    depthwise_tilings,
    select_depthwise,
)
from fuseline.compiler.backends.cuda.products import Product, Products
from fuseline.compiler.backends.cuda.strip_gemm import select_gathered_in_strips, select_in_strips
from fuseline.compiler.backends.cuda.tiling import GemmTiling
from fuseline.compiler.backends.cuda.warpgroup_tiling import WarpgroupTiling
from fuseline.compiler.backends.cuda.windows import gathered_width, with_gathered_rows
from fuseline.compiler.backends.gpu_templates import (
    CHUNK,
    has_few_rows,
    has_flash_attention,
    select_attention,
    select_gathered,
)
from fuseline.compiler.backends.kernel_selection import (
    FLOATS,
    bounds,
    conv_as_loops,
    conv_as_matmul,
    is_depthwise,
    is_tiled,
    matmul_as_loops,
)
from fuseline.compiler.backends.target import (
    LIBRARY,
    KernelConfig,
    Selector,
    as_loops,
    template_under,
)
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.operand import locate
from fuseline.compiler.ops.attention import Attention
from fuseline.compiler.ops.constants import is_known
from fuseline.compiler.ops.convolution import Conv
from fuseline.compiler.ops.matmul import Matmul

_TINY = 1 << 18  # multiplications; a loop does fewer than this before a library has started
_DEEPEST_FOR_LIBRARY = 4608  # of a convolution; beyond it, cuDNN has taken twice the time of ours
_TRIED = 12  # tilings of an attention, in tuning


def _product_of(conv: Value) -> Product | None:
    """The product that it is, if our tiles can read its windows."""
    op, weight = conv.op, conv.inputs[1]
    assert isinstance(op, Conv)
    filters, height, width, channels = bounds(*weight.shape)
    if conv.dtype not in FLOATS or (op.groups > 1 and channels % CHUNK):
        return None
    gathered = gathered_width(conv)
    depth = height * (gathered or width * ix.round_up(channels, CHUNK))
    columns = filters // op.groups if op.groups > 1 else ix.round_up(filters, CHUNK)
    sizes = op.groups, ix.product(conv.shape[:3]), columns, depth
    suits = not gathered and depth <= _DEEPEST_FOR_LIBRARY
    return Product(sizes, weight, any(op.padding) and not gathered, suits_library=suits)


class _WithProducts(Selector):
    @property
    def products(self) -> Products:
        return Products(self.arch, self.units, self.layouts)


class CudaMatmul(_WithProducts):
    def configs(self, value: Value) -> list[KernelConfig]:
        if self.products.takes_strips(value):
            return []
        if is_tiled(value):
            return self.products.configs(Product.of(value))
        return [LIBRARY] if has_few_rows(value) else []

    def select(self, value: Value, config: KernelConfig | None) -> Value:
        if self.products.takes_strips(value):
            return select_in_strips(value, self.arch, self.units, self.layouts)
        (_, rows, columns), depth = value.shape, value.inputs[0].shape[2]
        if config is None:
            if gemv := select_gemv(value, self.arch, self.units, self.layouts):
                return gemv
            if loops := matmul_as_loops(value, thin=1 in (rows, columns, depth)):
                return loops
            config = self.products.config(Product.of(value))
            is_slow = config == LIBRARY or not value.dtype.is_narrow_float
            if is_slow and ix.upper(value.size * depth) <= _TINY:
                return as_loops(value)
        if isinstance(config, GemmTiling | WarpgroupTiling):
            return self.products.select(value, config)
        return libraries.select_gemm(value, self.layouts)


class CudaGatheredMatmul(_WithProducts):
    def select(self, value: Value, config: KernelConfig | None) -> Value:
        in_strips = select_gathered_in_strips(value, self.arch, self.units, self.layouts)
        return in_strips or select_gathered(value, self.layouts, self.products.select_gathered)


class CudaConv(_WithProducts):
    def configs(self, value: Value) -> list[KernelConfig]:
        if is_depthwise(value):
            return [*depthwise_tilings(value), *([LIBRARY] if value.dtype in FLOATS else [])]
        product = _product_of(value)
        return self.products.configs(product) if product and is_tiled(value) else []

    def select(self, value: Value, config: KernelConfig | None) -> Value:
        op = value.op
        assert isinstance(op, Conv)
        if config is None and is_depthwise(value):
            config = depthwise_tiling(value, self.units)
        if isinstance(config, DepthwiseTiling):
            return select_depthwise(value, config, self.layouts)
        if config is None and (loops := conv_as_loops(value)):
            return loops
        if (product := _product_of(value)) is None:
            return libraries.select_conv(value, self.layouts)
        if op.groups == 1 and value.shape[3] % CHUNK and is_known(value.inputs[1]):
            if locate(weight := value.inputs[1]).base in self.layouts.shared:
                self.layouts.shared.add(self.layouts.padded(weight, 0, CHUNK))
            return self.layouts.with_aligned_columns(value, 0, CHUNK)
        config = config or self.products.config(product)
        if not isinstance(config, GemmTiling | WarpgroupTiling):
            aligned = self.layouts.with_aligned_channels(value, CHUNK)
            return libraries.select_conv(aligned, self.layouts)
        if gathered_width(value):
            value = with_gathered_rows(value)
        value = self.layouts.with_aligned_channels(value, CHUNK)
        x = value.inputs[0]
        x = self.layouts.ensure(x, lambda y: y.is_dense(CHUNK) or y.has_runs(CHUNK, CHUNK))
        result = conv_as_matmul(value, x)
        if is_tiled(value):  # Its product does not show all that the choice went by.
            inner = template_under(result)
            selected = self.products.select(inner, config)
            inner.op, inner.inputs = selected.op, selected.inputs
        return result


def likely_config(value: Value, products: Products) -> KernelConfig | None:
    """That of a product or a convolution that goes by its shape, if it takes tiles or a library."""
    if (
        not isinstance(value.op, Matmul | Conv)
        or not is_tiled(value)
        or products.takes_strips(value)
    ):
        return None
    product = _product_of(value) if isinstance(value.op, Conv) else Product.of(value)
    return product and products.config(product)


class CudaAttention(Selector):
    def _attention_tilings(self, value: Value) -> list[Tiling]:
        assert isinstance(value.op, Attention)
        q, k, v = value.inputs[:3]
        head, width = (ix.round_up(x, CHUNK) for x in bounds(q.shape[3], v.shape[3]))
        counts = bounds(*q.shape[:3], (q if value.op.cached else k).shape[2])
        itemsize = value.dtype.itemsize
        mapped = not value.op.joined and suit_copy_engine([*map(locate, (q, k, v))])
        return ranked_attention_tilings(
            self.arch,
            self.units,
            itemsize,
            head,
            width,
            *counts,
            op=value.op,
            mapped=mapped,
        )

    def configs(self, value: Value) -> list[KernelConfig]:
        """Attention over a cache has none: its work depends on how much of that is filled."""
        assert isinstance(value.op, Attention)
        if value.op.cached or not has_flash_attention(value):
            return []
        return [*self._attention_tilings(value)[:_TRIED]]

    def select(self, value: Value, config: KernelConfig | None) -> Value:
        def aligned(value: Value) -> Value:
            assert isinstance(value.op, Attention)
            if selected := select_decode_attention(value, self.arch, self.units):
                return selected
            tiles = config if isinstance(config, Tiling) else self._attention_tilings(value)[0]
            return replace(value, op=FlashAttention(value.op, tiles))

        return select_attention(value, self.layouts, aligned)
