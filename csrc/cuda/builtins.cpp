#include "cuda/builtins.h"

#include <algorithm>

#include "core/error.h"
#include "cuda/cuda.h"

namespace fuseline::cuda {
namespace {

// A program that is loaded without Python needs these too, so their source is in the binary.
constexpr std::string_view source =
#include "cuda/builtins.cuh"
    ;

// As builtins.cuh has it.
struct Copy {
  struct Axis {
    int64_t size, to_stride, from_stride;
  };
  std::byte* to;
  const std::byte* from;
  int64_t count, element_size, rank;
  std::array<Axis, 32> axes;  // Innermost first.
};

// The numbers that builtins.cuh gives them.
static_assert(DType::Float16 == DType{6} && DType::BFloat16 == DType{7});
static_assert(Activation::Relu == Activation{1} && Activation::GeluTanh == Activation{2});

struct Builtins {
  explicit Builtins(const Gpu& gpu) : module(gpu.load(build(source, gpu.info().arch))) {
    driver().cuModuleGetFunction(&copy, module.get(), "strided_copy");
    driver().cuModuleGetFunction(&epilogue, module.get(), "epilogue");
  }

  std::shared_ptr<CUmod_st> module;
  CUfunction copy = nullptr, epilogue = nullptr;
};

template <class Argument>
void launch(CUfunction function, Argument argument, int64_t count, CUstream stream) {
  constexpr unsigned threads = 256;
  constexpr int64_t max_blocks = 1 << 16;
  const auto blocks = static_cast<unsigned>(std::min((count + threads - 1) / threads, max_blocks));
  const CUlaunchConfig config{blocks, 1, 1, threads, 1, 1, 0, stream};
  void* arguments = &argument;
  driver().cuLaunchKernelEx(&config, function, &arguments, nullptr);
}

// Merges the axes that are contiguous on both sides, because each costs the kernel a division.
Copy describe_copy(const Tensor& to, const Tensor& from) {
  Copy copy{.to = to.data, .from = from.data, .count = 1, .element_size = size_of(to.dtype)};
  for (size_t i = to.shape.size(); i-- > 0;) {
    const Copy::Axis axis{to.shape[i], to.strides[i], from.strides[i]};
    if (axis.size == 1) continue;
    copy.count *= axis.size;
    Copy::Axis* inner = copy.rank > 0 ? &copy.axes[copy.rank - 1] : nullptr;
    if (inner && axis.to_stride == inner->size * inner->to_stride &&
        axis.from_stride == inner->size * inner->from_stride) {
      inner->size *= axis.size;
    } else if (copy.rank < std::ssize(copy.axes)) {
      copy.axes[copy.rank++] = axis;
    } else {
      fail("cannot copy a tensor with over ", copy.rank, " strided axes. Make it contiguous.");
    }
  }
  return copy;
}

}  // namespace

void enqueue_copy(const Gpu& gpu, const Tensor& to, const Tensor& from, CUstream stream) {
  const Copy copy = describe_copy(to, from);
  const Copy::Axis& inner = copy.axes.front();
  if (copy.rank == 0 || (copy.rank == 1 && inner.to_stride == copy.element_size &&
                         inner.from_stride == copy.element_size)) {
    driver().cuMemcpyDtoDAsync_v2(device_pointer(to.data), device_pointer(from.data),
                                  copy.count * copy.element_size, stream);
  } else {
    launch(shared<Builtins>(gpu).copy, copy, copy.count, stream);
  }
}

Enqueue plan_epilogue(const Gpu& gpu, const Epilogue& epilogue) {
  return [function = shared<Builtins>(gpu).epilogue, epilogue](CUstream stream) {
    launch(function, epilogue, epilogue.batch * epilogue.rows * epilogue.columns, stream);
  };
}

}  // namespace fuseline::cuda
