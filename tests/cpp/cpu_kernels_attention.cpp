// fl::attention against a plain softmax in double.
#include "../../cpu_kernels/attention.hpp"
#include "cpu_kernels.h"

namespace {

constexpr float inf = fl::infinity<float>();

struct Shape {
  int64_t queries, keys;
  int64_t past;  // query i of the first batch sees i + past keys; the second batch sees two more
};

template <class Storage, int HeadSize, int ValueSize>
struct Problem {
  using T = Storage;
  static constexpr int head_size = HeadSize, value_size = ValueSize;
  static constexpr bool safe = true, causal = false, has_sinks = false;
  static constexpr int shrink = 1;
  Shape shape;
  std::vector<T> qs = random_values<T>(6 * queries() * head_size);
  std::vector<T> ks = random_values<T>(6 * keys() * head_size);
  std::vector<T> vs = random_values<T>(6 * keys() * value_size);
  std::vector<float> mask = random_values<float>(queries() * keys());
  mutable std::vector<float> output = std::vector<float>(6 * queries() * value_size, inf);

  int64_t batches() const { return 2; }
  int64_t heads() const { return 3; }
  int64_t queries() const { return shape.queries; }
  int64_t keys() const { return shape.keys; }
  int64_t visible(int64_t b, int64_t i) const { return i + shape.past + 2 * b; }
  int64_t first(int64_t, int64_t) const { return 0; }
  float sink(int64_t) const { return -inf; }

  int64_t key_row(int64_t b, int64_t h, int64_t j) const {
    REQUIRE(j < keys() && j < visible(b, queries() - 1), "a hidden key was read");
    return (b * heads() + h) * keys() + j;
  }
  int64_t query_row(int64_t b, int64_t h, int64_t i) const {
    REQUIRE(i < queries(), "no such query");
    return (b * heads() + h) * queries() + i;
  }
  const T* q(int64_t b, int64_t h, int64_t i) const { return &qs[query_row(b, h, i) * head_size]; }
  const T* k(int64_t b, int64_t h, int64_t j) const { return &ks[key_row(b, h, j) * head_size]; }
  const T* v(int64_t b, int64_t h, int64_t j) const { return &vs[key_row(b, h, j) * value_size]; }

  template <int N>
  fl::Lanes<float, N> score(int64_t, int64_t, int64_t i, int64_t j, fl::Lanes<float, N> x) const {
    REQUIRE(j % N == 0 && j + N <= keys(), "a score outside the mask");
    for (int l = 0; l < N; ++l) x[l] = x[l] * 0.5f + mask[i * keys() + j + l];
    return x;
  }

  template <int N>
  void store(int64_t b, int64_t h, int64_t i, int64_t d, fl::Lanes<float, N> x) const {
    REQUIRE(d + N <= value_size, "a store outside its row");
    fl::store_lanes<N>(&output[query_row(b, h, i) * value_size + d], x);
  }

  std::vector<double> expected(int64_t b, int64_t h, int64_t i) const {
    std::vector<double> result(value_size);
    double total = 0;
    for (int64_t j = 0; j < std::min(visible(b, i), keys()); ++j) {
      double dot = 0;
      for (int d = 0; d < head_size; ++d)
        dot += fl::load(q(b, h, i) + d) * fl::load(k(b, h, j) + d);
      const double weight = std::exp(dot * 0.5 + mask[i * keys() + j]);
      total += weight;
      for (int d = 0; d < value_size; ++d) result[d] += weight * fl::load(v(b, h, j) + d);
    }
    for (double& x : result) x /= total == 0 ? 1 : total;  // As in PyTorch, 0 * NaN shows.
    return result;
  }
};

template <class Op, int MR, int NV, int Queries>
void check(Shape shape) {
  Op op{shape};
  // Query 1 sees nothing, query 2 nothing in its first block, and query 3 a NaN.
  for (int64_t i = 1; i < std::min<int64_t>(shape.queries, 4); ++i) {
    for (int64_t j = 0; j < shape.keys; ++j) {
      if (i == 1 || j < 70) op.mask[i * shape.keys + j] = i == 3 && j == 0 ? NAN : -inf;
    }
  }
  // In one head a value is NaN, which only the queries that see it may notice.
  if (shape.keys > 9) fl::store(&op.vs[9 * Op::value_size], NAN);

  constexpr int bytes = 1 << 17;
  const int64_t tasks = 6 * fl::ceil_div(shape.queries, Queries);
  for (int64_t task = 0; task < tasks; task += 2) {
    fl::attention<Op, MR, NV, Queries, 64, bytes>(op, task, task + 2, dirty_scratch(bytes).data());
  }
  for (int64_t row = 0; row < 6 * shape.queries; ++row) {
    const int64_t head = row / shape.queries;
    const float* got = &op.output[row * Op::value_size];
    for (const double expected : op.expected(head / 3, head % 3, row % shape.queries)) {
      REQUIRE(std::isnan(expected) ? std::isnan(*got) : std::abs(*got - expected) < 2e-6,
              "%g is not %g", *got, expected);
      ++got;
    }
  }
}

}  // namespace

int main() {
  for (const Shape shape : {Shape{1, 1, 1}, Shape{1, 300, 200}, Shape{7, 5, 5}, Shape{9, 20, -3},
                            Shape{75, 75, 1}, Shape{25, 131, 131}, Shape{14, 192, 120}}) {
    check<Problem<float, 64, 64>, 6, 4, 24>(shape);
    check<Problem<half, 19, 83>, 6, 2, 12>(shape);
    check<Problem<bfloat, 40, 3>, 1, 4, 2>(shape);
  }
}
