// The C++ interface on a CUDA device: generation, fallbacks that enqueue their own work, and
// tensors in the device's memory. Its arguments are a language model, and the fallbacks' program.
#include "../cpp/host.h"

#include <algorithm>
#include <vector>

#include "cuda/api/driver.h"

using namespace host;
using namespace fuseline::cuda;

namespace fuseline::cuda {
#define DECLARE(name, ...) extern "C" std::type_identity_t<__VA_ARGS__> name;
FUSELINE_DRIVER_FUNCTIONS(DECLARE)
}  // namespace fuseline::cuda

namespace {

using Floats = std::vector<float>;

float* upload(const Floats& values) {
  CUdeviceptr address = 0;
  CHECK(cuMemAlloc_v2(&address, 4 * values.size()) == CUDA_SUCCESS);
  CHECK(cuMemcpyHtoDAsync_v2(address, values.data(), 4 * values.size(), nullptr) == CUDA_SUCCESS);
  return reinterpret_cast<float*>(address);
}

Floats download(const void* data, size_t count, void* stream = nullptr) {
  Floats values(count);
  CHECK(cuMemcpyDtoHAsync_v2(values.data(), device_pointer(data), 4 * count, CUstream(stream)) ==
        CUDA_SUCCESS);
  CHECK(cuStreamSynchronize(CUstream(stream)) == CUDA_SUCCESS);
  return values;
}

void generates(const char* file) {
  Session session(Program(file, "cuda"));
  const auto reply = replies_of(session);
  CHECK(reply({1, 2}, 40, 99) == Ids{3, 4, 5, 6, 7, 8, 9, 4, 2, 10, 0});
  CHECK(reply({1}, 40, 3) == Ids{2, 3, 4});  // Steps that were queued ahead must not count.
  CHECK(reply({1, 2, 3}, 2, 99) == Ids{4, 5});
  const auto hot = [&](int64_t seed) {
    return reply({1}, 20, 99, {.temperature = 50, .seed = seed});
  };
  CHECK(hot(1) == hot(1) && hot(1) != hot(2));
}

void falls_back(const char* file) {
  const auto by_way_of_the_host = [](auto change) {
    return [=](const FallbackCall& call) {
      CHECK(call.inputs[0].on_device && call.outputs[0].on_device);
      Floats x = download(call.inputs[0].data, call.inputs[0].shape[0], call.stream);
      change(x);
      CHECK(cuMemcpyHtoDAsync_v2(device_pointer(call.outputs[0].data), x.data(), 4 * x.size(),
                                 CUstream(call.stream)) == CUDA_SUCCESS);
    };
  };
  const auto scale = by_way_of_the_host([](Floats& x) {
    for (float& each : x) each *= 3;
  });
  const auto reverse = by_way_of_the_host([](Floats& x) { std::ranges::reverse(x); });
  Session session(
      Program(file, "cuda", {{"demo.scale.default", scale}, {"demo.reverse.default", reverse}}));
  CHECK(look_up(session, {7, 0, 2, 1}) == std::array<float, 4>{31, 61, 1, 211});
  CHECK_FAILS(FAILED, "out of range", look_up(session, {8, 0, 2, 1}), session.synchronize());
}

// Each call has other tensors, so the graph is patched. The last has strides, so a kernel copies.
void uses_the_callers_memory() {
  Session session(Program(path("classifier.fuse"), "cuda"));
  for (const bool strided : {false, false, true}) {
    Batch batch(4);
    const int64_t strides[] = {4, 16};
    batch.input.data = upload(batch.pixels);
    batch.outputs[0].data = upload(batch.logits);
    batch.outputs[0].strides = strided ? strides : nullptr;
    batch.input.on_device = batch.outputs[0].on_device = 1;
    batch.run(session);
    session.synchronize();
    const Floats found = download(batch.outputs[0].data, 12);
    for (int n = 0; n < 12; ++n) batch.logits[n] = found[strided ? n % 3 * 4 + n / 3 : n];
    CHECK(batch.matches_eager());
  }
}

void copies_state_on_the_device() {
  const Program program(path("classifier.fuse"), "cuda");
  Session first(program), second(program);
  const Port& port = program.states()[0];
  const Tensor state = tensor(upload({0, 0}), port.dtype, {port.max_shape, port.rank}, On::Device);
  Batch batch(3);
  batch.run(first);
  first.get_state({state});
  second.set_state({state});
  CHECK((batch.run(second), batch.seen == 6));
}

}  // namespace

int main(int count, char** arguments) {
  CHECK(count == 3 && cuInit(0) == CUDA_SUCCESS);
  CUcontext context = nullptr;
  CHECK(cuDevicePrimaryCtxRetain(&context, 0) == CUDA_SUCCESS &&
        cuCtxSetCurrent(context) == CUDA_SUCCESS);
  generates(arguments[1]);
  falls_back(arguments[2]);
  uses_the_callers_memory();
  copies_state_on_the_device();
  return check::failed;
}
