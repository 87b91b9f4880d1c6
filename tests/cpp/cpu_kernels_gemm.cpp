// fl::gemm against plain loops, as a convolution along one axis so that runs and padding count.
#include <type_traits>

#include "../../cpu_kernels/gemm.hpp"
#include "cpu_kernels.h"

namespace {

struct Shape {
  int64_t batches, rows, columns, taps, channels;
};

template <class Storage>
struct Convolution {
  using T = Storage;
  static constexpr bool few_rows = !std::is_same_v<T, float>;  // So that both ways are tried.
  Shape shape;
  int64_t width;
  const T* input;
  const T* packed;
  float* output;
  int* stores;

  int64_t batches() const { return shape.batches; }
  int64_t rows() const { return shape.rows; }
  int64_t columns() const { return shape.columns; }
  int64_t depth() const { return shape.taps * shape.channels; }
  int64_t run() const { return shape.channels; }
  int64_t step() const { return 1; }
  int64_t panels() const { return fl::ceil_div(columns(), width); }

  const T* a(int64_t batch, int64_t m, int64_t k) const {
    REQUIRE(m < rows() && k < depth() && k % run() == 0, "a run outside the input");
    return has(batch, m, k) ? input + (batch * rows() + source_row(m, k)) * run() : nullptr;
  }

  int64_t source_row(int64_t m, int64_t k) const { return m + k / run() - shape.taps / 2; }

  bool has(int64_t /*batch*/, int64_t m, int64_t k) const {
    return source_row(m, k) >= 0 && source_row(m, k) < rows();
  }

  const T* b(int64_t batch, int64_t panel) const {
    REQUIRE(batch < batches() && panel < panels(), "a panel outside the weights");
    return packed + (batch * panels() + panel) * depth() * width;
  }

  template <int N>
  void store(int64_t batch, int64_t m, int64_t n, fl::Lanes<float, N> x) const {
    REQUIRE(m < rows() && n + N <= columns() && n % N == 0, "a store outside the output");
    const int64_t at = (batch * rows() + m) * columns() + n;
    fl::store_lanes<N>(output + at, x);
    for (int l = 0; l < N; ++l) ++stores[at + l];
  }

  double weight(int64_t batch, int64_t n, int64_t k) const {
    return fl::load(b(batch, n / width) + k * width + n % width);
  }
};

// MXFP4 or FP8. Its scales are the first of the plain weights.
template <class T, int Bits>
struct Quantized : Convolution<T> {
  using Code = uint8_t;
  using Format = fl::Format<Bits, true, Bits == 4 ? 32 : 128, fl::Shift::none, 0, false>;
  static constexpr int bits = Bits;
  std::vector<Code> codes;

  explicit Quantized(const Convolution<T>& plain) : Convolution<T>(plain) {
    const int64_t count = plain.batches() * plain.panels() * plain.width * plain.depth() * bits / 8;
    for (const float x : random_values<float>(count)) codes.push_back(Code(std::lround(x * 128)));
  }

  const Code* b(int64_t batch, int64_t panel) const {
    return codes.data() + (scales(batch, panel) - this->packed) * bits / 8;
  }

  const T* scales(int64_t batch, int64_t panel) const { return Convolution<T>::b(batch, panel); }

  double weight(int64_t batch, int64_t n, int64_t k) const {
    const int code = b(batch, n / this->width)[k * bits / 8 * this->width + n % this->width];
    constexpr int top = 1 << (bits - 1), steps = bits == 4 ? 2 : 8, bias = bits == 4 ? 1 : 7;
    const int own = bits == 4 && k % 2 ? code / 16 : code % (2 * top), exponent = own % top / steps;
    const double mantissa = own % steps / double{steps} + (exponent > 0);
    const double size = std::ldexp(mantissa, std::max(exponent, 1) - bias);
    return (own < top ? size : -size) * Convolution<T>::weight(batch, n, k / Format::group);
  }
};

template <class Op>
double product(const Op& op, int64_t batch, int64_t m, int64_t n) {
  double sum = 0;
  for (int64_t k = 0; k < op.depth(); ++k) {
    const auto* from = op.a(batch, m, k - k % op.run());
    if (from != nullptr) sum += fl::load(from + k % op.run()) * op.weight(batch, n, k);
  }
  return sum;
}

template <class T, int MR, int NV, int Tiles, int Panels, int Chunk, int Bits = 0>
void check(Shape shape) {
  constexpr int64_t width = int64_t{NV} * fl::float_lanes;
  const auto [batches, rows, columns, taps, channels] = shape;
  const auto input = random_values<T>(batches * rows * channels);
  const auto packed = random_values<T>(batches * fl::round_up(columns, width) * taps * channels);
  std::vector<float> output(batches * rows * columns);
  std::vector<int> stores(output.size());
  using Op = std::conditional_t<Bits == 0, Convolution<T>, Quantized<T, Bits>>;
  const Op op(
      Convolution<T>{shape, width, input.data(), packed.data(), output.data(), stores.data()});
  constexpr int largest_weight = Bits == 0 ? 1 : (Bits == 4 ? 6 : 480);
  constexpr int64_t dequantized = Bits != 0 && Tiles > 2 ? width * Panels * Chunk : 0;
  const int64_t tasks =
      batches * fl::ceil_div(rows, int64_t{Tiles} * MR) * fl::ceil_div(columns, Panels * width);
  const auto run = [&](int64_t begin, int64_t end) {
    auto scratch =
        dirty_scratch(sizeof(float) * (MR * (width * Tiles * Panels + Chunk) + dequantized));
    fl::gemm<Op, MR, NV, Tiles, Panels, Chunk>(op, begin, end, scratch.data());
  };

  run(0, tasks);
  for (int64_t i = 0; i < std::ssize(output); ++i) {
    const double expected = product(op, i / columns / rows, i / columns % rows, i % columns);
    REQUIRE(stores[i] == 1, "stored %d times", stores[i]);
    REQUIRE(std::abs(output[i] - expected) < 2e-5 * largest_weight, "%g is not %g", output[i],
            expected);
  }
  const auto together = output;
  for (int64_t task = tasks; task-- > 0;) run(task, task + 1);
  REQUIRE(output == together, "the split of tasks changes the result");
}

}  // namespace

int main() {
  for (const int64_t rows : {1, 2, 5, 6, 7, 13, 49}) {
    for (const Shape shape :
         {Shape{1, rows, 1, 1, 1}, Shape{2, rows, 67, 1, 131}, Shape{1, rows, 200, 9, 21},
          Shape{3, rows, 16, 3, 70}, Shape{1, rows, 128, 45, 1}, Shape{1, rows, 33, 2, 64}}) {
      check<float, 6, 4, 3, 2, 64>(shape);
      check<half, 8, 3, 2, 1, 64>(shape);
      check<bfloat, 1, 2, 1, 3, 32>(shape);
    }
    for (const Shape shape :
         {Shape{1, rows, 1, 1, 64}, Shape{2, rows, 67, 1, 320}, Shape{1, rows, 200, 1, 128}}) {
      check<bfloat, 8, 3, 4, 2, 192, 4>(shape);
      check<half, 3, 2, 2, 3, 64, 4>(shape);
      check<float, 1, 4, 1, 1, 128, 4>(shape);
      check<float, 3, 2, 4, 2, 192, 8>(shape);
      check<bfloat, 2, 2, 1, 1, 64, 8>(shape);
    }
  }
}
