#include "api/boundary.h"

#include <algorithm>

namespace fuseline::api {
namespace {

static_assert(DType{FUSELINE_BOOL} == DType::Bool && DType{FUSELINE_INT32} == DType::Int32 &&
              DType{FUSELINE_BFLOAT16} == DType::BFloat16 && FUSELINE_FLOAT64 + 1 == kDTypeCount);

// Of fixed size, so that there is room to say that memory has run out.
thread_local std::array<char, 8192> last_error;

fuseline_status keep(fuseline_status status, std::string_view message) {
  last_error[message.copy(last_error.data(), last_error.size() - 1)] = '\0';
  return status;
}

}  // namespace

fuseline_status report(fuseline_status otherwise) noexcept {
  try {
    throw;
  } catch (const BadInput& error) {
    return keep(FUSELINE_BAD_ARGUMENT, error.what());
  } catch (const BadFile& error) {
    return keep(FUSELINE_BAD_FILE, error.what());
  } catch (const Interrupted& error) {
    return keep(FUSELINE_INTERRUPTED, error.what());
  } catch (const QueueFull& error) {
    return keep(FUSELINE_QUEUE_FULL, error.what());
  } catch (const OutOfMemory& error) {
    return keep(FUSELINE_OUT_OF_MEMORY, error.what());
  } catch (const std::bad_alloc&) {
    return keep(FUSELINE_OUT_OF_MEMORY, "Out of memory on the host.");
  } catch (const std::exception& error) {
    return keep(otherwise, error.what());
  } catch (...) {
    return keep(FUSELINE_FAILED, "A callback threw an exception.");
  }
}

void import_tensors(const fuseline_tensor* tensors, std::span<const Port> ports,
                    std::vector<Tensor>& views) {
  views.clear();
  for (const fuseline_tensor& given : required(tensors, ports.size(), "tensors")) {
    const std::string& label = ports[views.size()].label;
    if (fuseline_dtype_size(given.dtype) == 0)
      fail<BadInput>(label, ": there is no dtype ", given.dtype, ".");
    if (given.on_device != 0 && given.on_device != 1)
      fail<BadInput>(label, ": on_device must be 0 or 1.");
    if (given.rank > kMaxRank) fail<BadInput>(label, " has ", given.rank, " axes.");
    if (given.rank > 0 && !given.shape) fail<BadInput>(label, " has no shape.");
    const Sizes shape(given.shape, given.rank),
        strides(given.strides, given.strides ? given.rank : 0);
    for (const int64_t size : shape) {
      if (size < 0) fail<BadInput>(label, " has the size ", size, ".");
    }
    views.push_back({static_cast<std::byte*>(given.data), static_cast<DType>(given.dtype), shape,
                     strides, given.on_device != 0});
  }
}

void check_memory(std::span<const Tensor> tensors, std::span<const Port> ports) {
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Tensor& tensor = tensors[i];
    if (std::ranges::count(tensor.shape, 0) > 0) continue;
    if (!tensor.data) fail<BadInput>(ports[i].label, " has a shape but no data.");
    // A GPU would fault, and take the whole context with it.
    auto bits = reinterpret_cast<uintptr_t>(tensor.data);
    for (const int64_t stride : tensor.strides) bits |= stride;
    if (tensor.on_device && bits % size_of(tensor.dtype) != 0) {
      fail<BadInput>(ports[i].label, ": on a GPU, its address and strides must be multiples of ",
                     size_of(tensor.dtype), " bytes.");
    }
  }
}

}  // namespace fuseline::api

const char* fuseline_last_error() { return fuseline::api::last_error.data(); }

size_t fuseline_dtype_size(fuseline_dtype dtype) {
  const bool known = dtype >= 0 && dtype <= FUSELINE_FLOAT64;
  return known ? fuseline::size_of(static_cast<fuseline::DType>(dtype)) : 0;
}
