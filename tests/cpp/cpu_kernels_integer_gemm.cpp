// fl::round_rows and fl::integer_gemm against plain loops, in each way that the processor has.
#include <algorithm>
#include <cstring>
#include <type_traits>

#include "../../cpu_kernels/integer_gemm.hpp"
#include "cpu_kernels.h"

namespace {

template <class T, class F, int Size, int NV>
struct Product {
  using Format = F;
  using Run = fl::RoundedRun<Size>;
  static constexpr int bits = F::bits, size = Size, width = NV * fl::float_lanes;
  static constexpr bool few_rows = false;
  int64_t m_size, n_size, k_size;
  std::vector<T> input = random_values<T>(m_size * k_size);
  std::vector<T> all_scales = random_values<T>(fl::round_up(n_size, width) * k_size);
  std::vector<uint8_t> codes = std::vector<uint8_t>(all_scales.size() * bits / 8);
  mutable std::vector<Run> runs = std::vector<Run>(input.size() / size);
  mutable std::vector<float> output = std::vector<float>(m_size * n_size);
  mutable std::vector<int> stores = std::vector<int>(output.size());

  int64_t batches() const { return 1; }
  int64_t rows() const { return m_size; }
  int64_t columns() const { return n_size; }
  int64_t depth() const { return k_size; }
  int64_t run() const { return k_size; }
  Run* rounded() const { return runs.data(); }

  const Run* a(int64_t /*batch*/, int64_t m) const {
    REQUIRE(m < rows(), "a row outside the input");
    return rounded() + m * depth() / size;
  }

  const uint8_t* b(int64_t /*batch*/, int64_t panel) const {
    REQUIRE(panel * width < columns(), "a panel outside the weights");
    return codes.data() + panel * width * depth() * bits / 8;
  }

  const T* scales(int64_t /*batch*/, int64_t panel) const {
    return all_scales.data() + panel * width * fl::ceil_div(depth(), F::group) * F::per_group;
  }

  template <int N>
  void store(int64_t /*batch*/, int64_t m, int64_t n, fl::Lanes<float, N> x) const {
    REQUIRE(m < rows() && n + N <= columns() && n % N == 0, "a store outside the output");
    fl::store_lanes<N>(&output[m * columns() + n], x);
    for (int l = 0; l < N; ++l) ++stores[m * columns() + n + l];
  }

  double weight(int64_t n, int64_t k) const {
    const auto byte = [&](int64_t i) {
      return b(0, n / width)[(i / 4 * width + n % width) * 4 + i % 4];
    };
    const auto scale = [&](int which) -> double {
      return fl::load(scales(0, n / width) + (k / F::group * F::per_group + which) * width +
                      n % width);
    };
    const int64_t first = k / 16 * 2 * bits, i = k % 16;
    int code = byte(first + i / 2) >> i % 2 * 4 & 15;
    if (bits == 6) code += (byte(first + 8 + i % 8 / 2) >> (i / 8 * 4 + i % 2 * 2) & 3) * 16;
    if (bits == 8) code = (byte(k) ^ 128) - 128;
    if (F::shift == fl::Shift::offset) return code * scale(0) + scale(1);
    return (code - (F::shift == fl::Shift::zero ? scale(1) : F::zero)) * scale(0);
  }

  std::vector<double> activations(int64_t m) const {
    std::vector<double> row(depth());
    for (int64_t k = 0; k < depth(); ++k) row[k] = fl::load(&input[m * depth() + k]);
    for (auto x = row.begin(); x != row.end(); x += size) {
      if (!std::all_of(x, x + size, [](double y) { return std::isfinite(y); })) continue;
      double step = 0x1p-126;
      for (int i = 0; i < size; ++i) {
        while (std::abs(x[i]) >= 127 * 256 * step) step *= 2;
      }
      for (int i = 0; i < size; ++i) x[i] = std::nearbyint(x[i] / step) * step;
    }
    return row;
  }
};

// The same product, as `round_rows` sees it.
template <class Op>
struct Rows : Op {
  const auto* a(int64_t /*batch*/, int64_t m) const { return &this->input[m * this->depth()]; }
};

// Rows with an outlier, the largest sums, the least of the next step, zeros and worse.
template <class Op>
void spoil(Op& op) {
  const auto fill = [&](int64_t m, int64_t from, int64_t to, float x) {
    for (; m < op.rows() && from < to; ++from) fl::store(&op.input[m * op.depth() + from], x);
  };
  fill(1, 5, 6, 1000);
  fill(2, 0, 64, -32511.75f);
  fill(3, 0, 64, 32512);
  fill(4, 0, op.depth(), 0);
  fill(5, 63, 64, NAN);
  fill(6, 33, 34, -INFINITY);
  fill(7, 0, op.depth(), 1e-35f);
  fill(8, 2, 5, INFINITY);
  fill(8, op.depth() - 1, op.depth(), -INFINITY);
  std::mt19937 engine;
  for (size_t i = 0; i < op.codes.size(); ++i) {
    const size_t column = i / 4 % op.width;
    op.codes[i] = column == 0 ? 0x80 : (column == 1 ? 0xff : engine());
  }
}

template <int MR, int NV, int Tiles, int Panels, int Chunk, class Op>
std::vector<float> multiplied(const Op& op) {
  const int64_t down = fl::ceil_div(op.rows(), int64_t{Tiles} * MR);
  std::ranges::fill(op.stores, 0);
  for (int64_t task = down * fl::ceil_div(op.columns(), Panels * op.width); task-- > 0;) {
    auto scratch = dirty_scratch(sizeof(float) * op.width * (Tiles * Panels * MR + Chunk / 2));
    fl::integer_gemm<Op, MR, NV, Tiles, Panels, Chunk>(op, task, task + 1, scratch.data());
  }
  REQUIRE(std::ranges::count(op.stores, 1) == std::ssize(op.stores), "not stored once each");
  return op.output;
}

bool same_bits(const std::vector<float>& a, const std::vector<float>& b) {
  return std::ranges::equal(a, b, [](float x, float y) {
    return fl::to_bits(x) == fl::to_bits(y) || (std::isnan(x) && std::isnan(y));
  });
}

template <class T, class F, int Size, int MR, int NV>
void check(int64_t rows, int64_t columns, int64_t depth) {
  using Op = Product<T, F, Size, NV>;
  Rows<Op> unrounded{{rows, columns, depth}};
  Op& op = unrounded;
  spoil(op);
  std::vector<float> first;
  for (const bool fast : {false, fl::FastDot::is_supported()}) {
    fl::uses_fast_dot = fast;
    fl::round_rows<Rows<Op>, 3>(unrounded, 0, fl::ceil_div(rows, 3), nullptr);
    const auto streamed = multiplied<MR, NV, 2, 1, 0>(op);
    if (first.empty()) first = streamed;
    REQUIRE(same_bits(streamed, first), "the instructions change the result");
    REQUIRE(same_bits(multiplied<MR, NV, 4, 2, 128>(op), first), "the tiling changes the result");
  }
  for (int64_t m = 0; m < rows; ++m) {
    const auto row = op.activations(m);
    for (int64_t n = 0; n < columns; ++n) {
      double sum = 0, size = 0;
      for (int64_t k = 0; k < depth; ++k) {
        sum += row[k] * op.weight(n, k);
        size += std::abs(row[k]) * (std::abs(op.weight(n, k)) + 1);
      }
      const float actual = first[m * columns + n];
      const bool is_close = std::abs(actual - sum) <= 3e-7 * size;
      REQUIRE(std::isnan(sum) ? std::isnan(actual) : (std::isinf(sum) ? actual == sum : is_close),
              "%g is not %g", actual, sum);
    }
  }
}

template <int Bits, int Group, fl::Shift How, int Zero = 0>
using Integers = fl::Format<Bits, false, Group, How, Zero, false>;

}  // namespace

int main() {
  using enum fl::Shift;
  for (const int64_t rows : {1, 2, 5, 8, 13, 49}) {
    for (const auto& [columns, depth] : {std::pair{1, 64}, {67, 320}, {128, 128}}) {
      check<float, Integers<4, 32, offset>, 32, 3, 2>(rows, columns, depth);
      check<half, Integers<8, 64, none>, 64, 3, 1>(rows, columns, depth);
      check<bfloat, Integers<4, 128, zero>, 32, 2, 3>(rows, columns, depth);
      check<half, Integers<6, 16, none, 32>, 16, 2, 2>(rows, columns, depth);
    }
  }
  const bool ran = fl::uses_fast_dot && !std::is_same_v<fl::FastDot, fl::PairDot>;
  std::printf("%s VNNI or dotprod\n", ran ? "with" : "without");
}
