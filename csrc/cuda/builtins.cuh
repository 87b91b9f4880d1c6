// The runtime's own kernels, as a string that builtins.cpp includes. Each thread takes one element
// at a time, in a loop over the grid: both serve odd shapes, where nothing is known of alignment.
R"cuda(
using int64_t = long long;

template <class Body>
__device__ void for_each(int64_t count, Body body) {
  const int64_t threads = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += threads) body(i);
}

struct Copy {
  char* to;
  const char* from;
  int64_t count, element_size, rank;
  struct {
    int64_t size, to_stride, from_stride;
  } axes[32];
};

extern "C" __global__ void strided_copy(const __grid_constant__ Copy copy) {
  for_each(copy.count, [&](int64_t i) {
    char* to = copy.to;
    const char* from = copy.from;
    for (int axis = 0; axis < copy.rank; ++axis) {
      const int64_t position = i % copy.axes[axis].size;
      i /= copy.axes[axis].size;
      to += position * copy.axes[axis].to_stride;
      from += position * copy.axes[axis].from_stride;
    }
    switch (copy.element_size) {
      case 1: *to = *from; break;
      case 2: *(short*)to = *(const short*)from; break;
      case 4: *(int*)to = *(const int*)from; break;
      default: *(int64_t*)to = *(const int64_t*)from;
    }
  });
}

enum DType : unsigned char { Float16 = 6, BFloat16 = 7 };
enum Activation : unsigned char { Relu = 1, GeluTanh = 2 };

struct Operand {
  void* data;
  int64_t stride, batch_stride;
};

struct Epilogue {
  Operand out, sums, bias, residual;
  int64_t batch, rows, columns;
  DType dtype;
  Activation activation;
};

__device__ float load(DType dtype, const void* data, int64_t i) {
  if (!data) return 0;
  if (dtype != Float16 && dtype != BFloat16) return ((const float*)data)[i];
  const unsigned short bits = ((const unsigned short*)data)[i];
  if (dtype == BFloat16) return __uint_as_float(unsigned{bits} << 16);
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ void store(DType dtype, void* data, int64_t i, float value) {
  unsigned short bits;
  if (dtype == Float16) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  } else if (dtype == BFloat16) {
    // Rounded by hand, to nearest even, because cards before sm_80 have no instruction for it.
    const unsigned wide = __float_as_uint(value);
    bits = value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  } else {
    ((float*)data)[i] = value;
    return;
  }
  ((unsigned short*)data)[i] = bits;
}

extern "C" __global__ void epilogue(const __grid_constant__ Epilogue e) {
  for_each(e.batch * e.rows * e.columns, [&](int64_t i) {
    const int64_t column = i % e.columns, row = i / e.columns % e.rows;
    const int64_t batch = i / e.columns / e.rows;
    auto at = [&](const Operand& x) { return batch * x.batch_stride + row * x.stride + column; };
    auto read = [&](const Operand& x) { return load(e.dtype, x.data, at(x)); };
    float y = read(e.sums) + read(e.bias) + read(e.residual);
    if (e.activation == Relu && y < 0) y = 0;
    if (e.activation == GeluTanh) {
      y = 0.5f * y * (1 + tanhf(0.7978845608f * (y + 0.044715f * y * y * y)));
    }
    store(e.dtype, e.out.data, at(e.out), y);
  });
}
)cuda"
