// fl::round_rows and fl::integer_gemm against plain loops, in each way that the processor has.
#include <algorithm>
#include <cstring>
#include <type_traits>

#include "../../cpu_kernels/integer_gemm.hpp"
#include "cpu_kernels.h"

namespace {

template <class T, int Bits, int NV>
struct Product {
  using Group = fl::RoundedGroup<Bits>;
  static constexpr int bits = Bits, group = Group::size, width = NV * fl::float_lanes;
  static constexpr bool few_rows = false;
  int64_t m_size, n_size, k_size;
  std::vector<T> input = random_values<T>(m_size * k_size);
  std::vector<T> all_scales = random_values<T>(fl::round_up(n_size, width) * k_size);
  std::vector<uint8_t> codes = std::vector<uint8_t>(all_scales.size() * bits / 8);
  mutable std::vector<Group> groups = std::vector<Group>(input.size() / group);
  mutable std::vector<float> output = std::vector<float>(m_size * n_size);
  mutable std::vector<int> stores = std::vector<int>(output.size());

  int64_t batches() const { return 1; }
  int64_t rows() const { return m_size; }
  int64_t columns() const { return n_size; }
  int64_t depth() const { return k_size; }
  int64_t run() const { return k_size; }
  Group* rounded() const { return groups.data(); }

  const Group* a(int64_t /*batch*/, int64_t m) const {
    REQUIRE(m < rows(), "a row outside the input");
    return rounded() + m * depth() / group;
  }

  const uint8_t* b(int64_t /*batch*/, int64_t panel) const {
    REQUIRE(panel * width < columns(), "a panel outside the weights");
    return codes.data() + panel * width * depth() * bits / 8;
  }

  const T* scales(int64_t /*batch*/, int64_t panel) const {
    return all_scales.data() + panel * width * depth() / group * (bits == 4 ? 2 : 1);
  }

  template <int N>
  void store(int64_t /*batch*/, int64_t m, int64_t n, fl::Lanes<float, N> x) const {
    REQUIRE(m < rows() && n + N <= columns() && n % N == 0, "a store outside the output");
    fl::store_lanes<N>(&output[m * columns() + n], x);
    for (int l = 0; l < N; ++l) ++stores[m * columns() + n + l];
  }

  double weight(int64_t n, int64_t k) const {
    const int64_t byte = k * bits / 8;
    const uint8_t code = b(0, n / width)[(byte / 4 * width + n % width) * 4 + byte % 4];
    const auto scale = [&](int64_t row) -> double {
      return fl::load(scales(0, n / width) + row * width + n % width);
    };
    if (bits == 8) return static_cast<int8_t>(code) * scale(k / group);
    return (k % 2 ? code / 16 : code % 16) * scale(k / group * 2) + scale(k / group * 2 + 1);
  }

  std::vector<double> activations(int64_t m) const {
    std::vector<double> row(depth());
    for (int64_t k = 0; k < depth(); ++k) row[k] = fl::load(&input[m * depth() + k]);
    for (auto x = row.begin(); x != row.end(); x += group) {
      double step = 0x1p-126;
      for (int i = 0; i < group; ++i) {
        if (!std::isfinite(x[i])) step = NAN;
        while (std::abs(x[i]) >= 127 * 256 * step) step *= 2;
      }
      for (int i = 0; i < group; ++i) x[i] = std::nearbyint(x[i] / step) * step;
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

template <class T, int Bits, int MR, int NV>
void check(int64_t rows, int64_t columns, int64_t depth) {
  using Op = Product<T, Bits, NV>;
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
      REQUIRE(std::isnan(sum) ? std::isnan(actual) : is_close, "%g is not %g", actual, sum);
    }
  }
}

}  // namespace

int main() {
  for (const int64_t rows : {1, 2, 5, 8, 13, 49}) {
    for (const auto& [columns, depth] : {std::pair{1, 64}, {67, 320}, {128, 128}}) {
      check<float, 4, 3, 2>(rows, columns, depth);
      check<half, 8, 3, 1>(rows, columns, depth);
      check<bfloat, 4, 2, 3>(rows, columns, depth);
    }
  }
  const bool ran = fl::uses_fast_dot && !std::is_same_v<fl::FastDot, fl::PairDot>;
  std::printf("%s VNNI or dotprod\n", ran ? "with" : "without");
}
