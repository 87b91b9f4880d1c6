#include "core/extents.h"

#include <algorithm>

#include "core/error.h"

namespace fuseline {
namespace {

struct ExtentCheck {
  void operator()(const auto& /*step*/) const {}

  void operator()(const GemmStep& step) const {
    const int64_t batch = size(step.batch), m = size(step.m), n = size(step.n), k = size(step.k);
    const auto matrix = [&](const Matrix& operand, int64_t rows, int64_t columns) {
      if (batch == 0 || rows == 0 || columns == 0) return;
      if (operand.transposed) std::swap(rows, columns);
      const int64_t last_row = checked_add(checked_multiply(batch - 1, size(operand.batch_stride)),
                                           checked_multiply(rows - 1, size(operand.stride)));
      fit(operand.ref, step.dtype, checked_add(last_row, columns));
    };
    matrix(step.a, m, k);
    matrix(step.b, k, n);
    matrix(step.out, m, n);
    if (step.residual) matrix(*step.residual, m, n);
    if (step.bias) fit(*step.bias, step.dtype, n);
  }

  void operator()(const ConvStep& step) const {
    fit(step.x, step.dtype, count(step.x_shape));
    fit(step.w, step.dtype, count(step.w_shape));
    fit(step.out, step.dtype, count(step.out_shape));
    if (step.residual) fit(*step.residual, step.dtype, count(step.out_shape));
    if (step.bias) fit(*step.bias, step.dtype, size(step.w_shape[0]));
  }

  void operator()(const HostStep& step) const {
    for (const auto* operands : {&step.inputs, &step.outputs}) {
      for (const auto& [ref, dtype, shape] : *operands) fit(ref, dtype, count(shape));
    }
  }

  int64_t size(const Expr& expr) const {
    const int64_t value = expr(symbols);
    if (value < 0) fail("a size or a stride is ", value);
    return value;
  }

  int64_t count(std::span<const Expr> shape) const {
    int64_t product = 1;
    for (const Expr& axis : shape) product = checked_multiply(product, size(axis));
    return product;
  }

  void fit(const Ref& ref, DType dtype, int64_t elements) const {
    const int64_t offset = size(ref.offset), bytes = checked_multiply(elements, size_of(dtype));
    if (bytes <= ref.extent - offset) return;
    fail(bytes, " bytes at offset ", offset, " do not fit in a buffer of ", ref.extent);
  }

  Symbols symbols;
};

}  // namespace

void check_extents(Steps steps, Symbols symbols) {
  for (const Step& step : steps) {
    try {
      if (step.runs(symbols)) std::visit(ExtentCheck{symbols}, step.work);
    } catch (const Error& error) {
      fail<BadFile>("The program is malformed: step ", step.describe(), ": ", error.what(), ".");
    }
  }
}

}  // namespace fuseline
