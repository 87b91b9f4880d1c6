// The driver's device, context, memory and modules.
#include <cstdlib>
#include <cstring>

#include "libraries/entry.h"
#include "machine/memory.h"
#include "machine/tensor_map.h"
#include "ptx/module.h"

struct CUctx_st {};

struct CUfunc_st {
  emulator::Kernel kernel;
  uint32_t static_bytes = 0, max_dynamic_bytes = 0;
};

struct CUmod_st {
  emulator::Module module;
  std::map<std::string, CUfunc_st> functions;
};

namespace emulator {

FUSELINE_DRIVER_FUNCTIONS(DECLARE_ENTRY)

namespace {

constexpr uint32_t kDefaultShared = 48 << 10, kMaxClusterBlocks = 8;

CUctx_st primary;
thread_local CUcontext current = nullptr;

const std::map<unsigned, const char*> kStatusNames{
    {kInvalidValue, "CUDA_ERROR_INVALID_VALUE"},
    {kOutOfMemory, "CUDA_ERROR_OUT_OF_MEMORY"},
    {kInvalidDevice, "CUDA_ERROR_INVALID_DEVICE"},
    {kInvalidImage, "CUDA_ERROR_INVALID_IMAGE"},
    {kInvalidContext, "CUDA_ERROR_INVALID_CONTEXT"},
    {kInvalidPtx, "CUDA_ERROR_INVALID_PTX"},
    {kIllegalState, "CUDA_ERROR_ILLEGAL_STATE"},
    {kNotFound, "CUDA_ERROR_NOT_FOUND"},
    {kLaunchFailed, "CUDA_ERROR_LAUNCH_FAILED"},
    {kCaptureUnsupported, "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED"},
    {kCaptureUnjoined, "CUDA_ERROR_STREAM_CAPTURE_UNJOINED"},
};

constexpr auto anywhere = enter<CUresult, kInvalidValue>;

struct Card {
  int multiprocessors, shared_kilobytes;
};

const std::map<int, Card> kCards{{75, {40, 64}},  {80, {108, 163}}, {86, {84, 99}},
                                 {89, {142, 99}}, {90, {132, 227}}, {120, {170, 99}},
                                 {121, {48, 99}}};

uint32_t max_shared() { return kCards.at(capability()).shared_kilobytes << 10; }

std::byte* allocate(size_t bytes) {
  require(bytes > 0, "an allocation of no bytes");
  std::byte* data = memory().allocate(bytes);
  if (!data) throw Refusal(kOutOfMemory, "out of memory");
  return data;
}

CUresult release(const void* address) {
  return in_context([&] { require(memory().release(address), "that is no allocation"); });
}

void* on_device(CUdeviceptr address, size_t bytes) {
  require(bytes == 0 || memory().find(address, bytes), "out-of-bounds copy of ", bytes,
          " bytes at ", memory().describe(address));
  return reinterpret_cast<void*>(address);
}

// A copy waits for all the kernels before it.
CUresult transfer(CUstream stream, std::function<void()> work) {
  return in_context([&] { enqueue(stream, [work] { memory().drain(), work(); }); });
}

}  // namespace

int capability() {
  const char* arch = std::getenv("FUSELINE_EMULATED_ARCH");
  return arch ? std::atoi(arch + sizeof("sm")) : 90;
}

CUresult in_context(const std::function<void()>& body) {
  return anywhere([&] {
    if (!current) throw Refusal(kInvalidContext, "the thread has no current context");
    body();
  });
}

Launch prepare(CUfunction function, Dim grid, Dim block, uint32_t dynamic_bytes, void** arguments) {
  const Kernel& kernel = function->kernel;
  const Dim cluster = kernel.cluster;
  const std::string name = "kernel " + kernel.name;
  require(block.count() > 0 && block.count() <= std::min<uint64_t>(kernel.max_threads, 1024) &&
              block.z <= 64,
          name, " cannot have blocks of ", show(block), " threads");
  require(grid.count() > 0 && grid.x <= 0x7fffffff && grid.y <= 0xffff && grid.z <= 0xffff, name,
          " cannot have a grid of ", show(grid));
  require(cluster.count() <= kMaxClusterBlocks && grid.x % cluster.x == 0 &&
              grid.y % cluster.y == 0 && grid.z % cluster.z == 0,
          name, " cannot have clusters of ", show(cluster), " in a grid of ", show(grid));
  require(dynamic_bytes <= function->max_dynamic_bytes, name, " asks for ", dynamic_bytes,
          " bytes of dynamic shared memory, and is allowed ", function->max_dynamic_bytes);
  Launch launch{&kernel, grid, block, dynamic_bytes};
  for (const Range& parameter : kernel.parameters) {
    launch.parameters.resize(parameter.end);
    std::memcpy(&launch.parameters[parameter.begin], *arguments++, parameter.end - parameter.begin);
  }
  return launch;
}

extern "C" {

CUresult cuInit(unsigned flags) {
  return anywhere([&] { require(flags == 0, "flags must be 0"); });
}

CUresult cuDriverGetVersion(int* version) {
  const char* given = std::getenv("FUSELINE_EMULATED_DRIVER");
  return *version = given ? std::atoi(given) : 13000, CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult status, const char** name) {
  return anywhere([&] { *name = kStatusNames.at(unsigned(status)); });
}

CUresult cuGetErrorString(CUresult, const char** text) {
  return anywhere([&] { *text = last_error.c_str(); });
}

CUresult cuDeviceGetCount(int* count) {
  return anywhere([&] { *count = 1; });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return anywhere([&] {
    if (ordinal != 0) throw Refusal(kInvalidDevice, "there is one device");
    *device = 0;
  });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute name, CUdevice) {
  const std::map<CUdevice_attribute, int> attributes{
      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, kCards.at(capability()).multiprocessors},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, max_shared()},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, capability() / 10},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, capability() % 10}};
  return anywhere([&] {
    require(attributes.contains(name), "the emulator does not know attribute ", unsigned(name));
    *value = attributes.at(name);
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) {
  return anywhere([&] { *context = &primary; });
}

CUresult cuCtxGetCurrent(CUcontext* context) { return *context = current, CUDA_SUCCESS; }

CUresult cuCtxSetCurrent(CUcontext context) { return current = context, CUDA_SUCCESS; }

CUresult cuMemGetInfo_v2(size_t* free, size_t* total) {
  return in_context([&] { *free = (*total = Memory::kCapacity) - memory().used(); });
}

CUresult cuMemAlloc_v2(CUdeviceptr* address, size_t bytes) {
  return in_context([&] { *address = device_pointer(allocate(bytes)); });
}

CUresult cuMemHostAlloc(void** address, size_t bytes, unsigned) {
  return in_context([&] { *address = allocate(bytes); });
}

CUresult cuMemFree_v2(CUdeviceptr address) { return release(reinterpret_cast<void*>(address)); }

CUresult cuMemFreeHost(void* address) { return release(address); }

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  return transfer(stream, [=] { std::memcpy(on_device(to, bytes), from, bytes); });
}

CUresult cuMemcpyDtoHAsync_v2(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return transfer(stream, [=] { std::memcpy(to, on_device(from, bytes), bytes); });
}

CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return transfer(stream,
                  [=] { std::memmove(on_device(to, bytes), on_device(from, bytes), bytes); });
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream) {
  return transfer(stream, [=] { std::memset(on_device(to, bytes), value, bytes); });
}

// A real cubin is refused, so the runtime builds a saved program's kernels again from their source.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return in_context([&] {
    const char* text = static_cast<const char*>(image);
    if (std::strncmp(text, "//", 2) != 0)
      throw Refusal(kInvalidImage, "the emulator runs only PTX");
    Module parsed(text);
    if (parsed.target > capability() || parsed.target / 10 != capability() / 10)
      throw Refusal(kInvalidImage, "it is for another device");
    *module = new CUmod_st{std::move(parsed)};
  });
}

CUresult cuModuleUnload(CUmodule module) {
  return in_context([&] { delete module; });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return in_context([&] {
    if (!module->module.functions.contains(name))
      throw Refusal(kNotFound, "named symbol not found");
    if (!module->functions.contains(name)) {
      CUfunc_st made;
      try {
        made.kernel = decode(module->module, name);
      } catch (const Error& error) {
        throw Refusal(kInvalidPtx, concat("kernel ", name, ", at ", error.what()));
      }
      for (const Range& range : made.kernel.shared) made.static_bytes += range.end - range.begin;
      require(made.static_bytes <= kDefaultShared, "too much static shared memory");
      made.max_dynamic_bytes = kDefaultShared - made.static_bytes;
      module->functions[name] = std::move(made);
    }
    *function = &module->functions[name];
  });
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute name, int value) {
  return in_context([&] {
    if (name == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) {
      return require(value >= -1 && value <= 100, "a carveout is a percentage");
    }
    require(name == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
            "the emulator does not know attribute ", unsigned(name));
    require(value >= 0 && function->static_bytes + value <= max_shared(), "a block has at most ",
            max_shared(), " bytes of shared memory");
    function->max_dynamic_bytes = value;
  });
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, uint32_t rank,
                                void* data, const uint64_t* sizes, const uint64_t* strides,
                                const uint32_t* box, const uint32_t* steps, CUtensorMapInterleave,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion,
                                CUtensorMapFloatOOBfill) {
  return in_context([&] {
    require(capability() >= 90, "tensor maps need sm_90");
    require(type == CU_TENSOR_MAP_DATA_TYPE_UINT16 && rank == 3 &&
                swizzle == CU_TENSOR_MAP_SWIZZLE_128B && box[0] == 64 && box[2] == 1 &&
                steps[0] * steps[1] * steps[2] == 1 && sizes[0] % 8 == 0,
            "the emulator does not know this tensor map");
    const auto address = reinterpret_cast<uint64_t>(data);
    require(address % 16 == 0 && (strides[0] | strides[1]) % 16 == 0, "a tensor map is misaligned");
    require(((sizes[0] - 1) | (sizes[1] - 1) | (sizes[2] - 1)) >> 32 == 0 &&
                (strides[0] | strides[1]) >> 40 == 0 && box[1] - 1 < 256,
            "a size of a tensor map is out of range");
    const TensorMap made{address, {sizes[0], sizes[1], sizes[2]}, {strides[0], strides[1]}, box[1]};
    std::memcpy(map, &made, sizeof made);
  });
}

}  // extern "C"
}  // namespace emulator
