"""For each template: the kernels worth timing, and the one that it takes."""

from fuseline.compiler.backends import gpu_templates
from fuseline.compiler.backends.metal import kernel_selection
from fuseline.compiler.backends.target import KernelConfig, Selector
from fuseline.compiler.ir.graph import Value


class MetalMatmul(Selector):
    def configs(self, value: Value) -> list[KernelConfig]:
        return kernel_selection.product_configs(value)

    def select(self, value: Value, config: KernelConfig | None) -> Value:
        return kernel_selection.select_matmul(value, self.layouts, config)


class MetalGatheredMatmul(Selector):
    def select(self, value: Value, config: KernelConfig | None) -> Value:
        return gpu_templates.select_gathered(value, self.layouts, kernel_selection.select_gathered)


class MetalConv(Selector):
    def configs(self, value: Value) -> list[KernelConfig]:
        return kernel_selection.product_configs(value)

    def select(self, value: Value, config: KernelConfig | None) -> Value:
        return kernel_selection.select_conv(value, self.layouts)


class MetalAttention(Selector):
    def select(self, value: Value, config: KernelConfig | None) -> Value:
        return gpu_templates.select_attention(
            value, self.layouts, kernel_selection.select_attention
        )
