"""For each template: the kernels worth timing, and the one that it takes."""

from fuseline.compiler.backends.cpu import templates
from fuseline.compiler.backends.target import KernelConfig, Selector
from fuseline.compiler.ir.graph import Value


class CpuMatmul(Selector):
    def configs(self, value: Value) -> list[KernelConfig]:
        return templates.product_configs(value)

    def select(self, value: Value, config: KernelConfig | None) -> Value:
        return templates.select_matmul(value, self.arch, self.layouts, config)


class CpuConv(Selector):
    def configs(self, value: Value) -> list[KernelConfig]:
        return templates.conv_configs(value, self.arch)

    def select(self, value: Value, config: KernelConfig | None) -> Value:
        return templates.select_conv(value, self.arch, self.layouts, config)


class CpuAttention(Selector):
    def select(self, value: Value, config: KernelConfig | None) -> Value:
        return templates.select_attention(value, self.arch, self.layouts)
