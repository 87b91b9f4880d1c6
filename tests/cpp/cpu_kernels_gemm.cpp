// fl::gemm against plain loops, as a convolution along one axis so that runs and padding count.
#include "../../cpu_kernels/gemm.hpp"
#include "cpu_kernels.h"

namespace {

struct Shape {
  int64_t batches, rows, columns, taps, channels;
};

template <class Storage>
struct Convolution {
  using T = Storage;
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
    const int64_t at = m + k / run() - shape.taps / 2;
    return at < 0 || at >= rows() ? nullptr : input + (batch * rows() + at) * run();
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

  double expected(int64_t batch, int64_t m, int64_t n) const {
    double sum = 0;
    for (int64_t k = 0; k < depth(); ++k) {
      const T* from = a(batch, m, k - k % run());
      const double weight = fl::load(b(batch, n / width) + k * width + n % width);
      if (from != nullptr) sum += fl::load(from + k % run()) * weight;
    }
    return sum;
  }
};

template <class T, int MR, int NV, int Tiles, int Panels, int Chunk>
void check(Shape shape) {
  constexpr int64_t width = int64_t{NV} * fl::float_lanes;
  const auto [batches, rows, columns, taps, channels] = shape;
  const auto input = random_values<T>(batches * rows * channels);
  const auto packed = random_values<T>(batches * fl::round_up(columns, width) * taps * channels);
  std::vector<float> output(batches * rows * columns);
  std::vector<int> stores(output.size());
  const Convolution<T> op{shape, width, input.data(), packed.data(), output.data(), stores.data()};
  const int64_t tasks =
      batches * fl::ceil_div(rows, int64_t{Tiles} * MR) * fl::ceil_div(columns, Panels * width);
  const auto run = [&](int64_t begin, int64_t end) {
    auto scratch = dirty_scratch(sizeof(float) * MR * (width * Tiles * Panels + Chunk));
    fl::gemm<Convolution<T>, MR, NV, Tiles, Panels, Chunk>(op, begin, end, scratch.data());
  };

  run(0, tasks);
  for (int64_t i = 0; i < std::ssize(output); ++i) {
    const double expected = op.expected(i / columns / rows, i / columns % rows, i % columns);
    REQUIRE(stores[i] == 1, "stored %d times", stores[i]);
    REQUIRE(std::abs(output[i] - expected) < 2e-5, "%g is not %g", output[i], expected);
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
  }
}
