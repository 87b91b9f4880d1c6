// Takes a session down the paths of a GPU, on a CPU that claims to have memory of its own.
#include "check.h"
#include "core/error.h"
#include "core/session.h"
#include "cpu/cpu.h"

using namespace fuseline;

namespace {

class SeparateDevice final : public Device {
 public:
  const Info& info() const override { return info_; }
  Memory allocate(size_t bytes) override { return cpu_->allocate(bytes); }
  Memory allocate_visible(size_t bytes) override { return cpu_->allocate_visible(bytes); }
  bool accepts(std::string_view arch) const override { return cpu_->accepts(arch); }
  std::string build(std::string_view source, std::string_view arch) const override {
    return cpu_->build(source, arch);
  }
  std::unique_ptr<Executable> load(const Plan& plan,
                                   std::span<const std::string> binaries) override {
    return cpu_->load(plan, binaries);
  }

 private:
  std::unique_ptr<Device> cpu_ = cpu::open();
  Info info_{"separate", "cpu", "", 1, false};
};

constexpr const char* kHeader = R"({"variants": [{
  "target": "cpu", "arch": "", "modules": [], "kernels": [],
  "states": [{"name": "s", "bytes": 8, "dtype": "int32", "shape": [2]}],
  "weights": [{"name": "w", "blob": 0}],
  "methods": [{
    "name": "forward", "symbols": [], "requires": [], "arena_bytes": 0,
    "inputs": [{"name": "x", "dtype": "int32", "shape": [2], "mutated": true}],
    "outputs": [{"name": "y", "dtype": "int32", "shape": [2]}],
    "steps": [{"kind": "host", "label": "add", "operator": "add", "args": [], "kwargs": {},
               "inputs": [], "outputs": [], "held": []}]
  }, {
    "name": "step", "symbols": [], "requires": [], "arena_bytes": 0, "inputs": [], "outputs": [],
    "steps": [{"kind": "host", "label": "step", "operator": "step", "args": [], "kwargs": {},
               "inputs": [], "held": [], "outputs": [{"dtype": "int32", "shape": [2], "ref":
                 {"space": "state", "index": 0, "offset": 0, "bytes": 8, "access": "w"}}]}]
  }]}]})";

using Four = std::array<int32_t, 4>;

// y = x + w, then x = -x. A negative x counts as an index out of range.
void add(const HostStep& /*step*/, const Call& call) {
  auto* x = reinterpret_cast<int32_t*>(call.inputs[0]);
  auto* y = reinterpret_cast<int32_t*>(call.outputs[0]);
  const auto* w = reinterpret_cast<int32_t*>(call.storage.weights[0]);
  for (int i = 0; i < 2; ++i) {
    if (x[i] < 0) *reinterpret_cast<int32_t*>(call.storage.flag) = 1;
    y[i] = x[i] + w[i];
    x[i] = -x[i];
  }
}

// Runs on every second element of each.
void run(Session& session, Four& x, Four& y, bool on_device) {
  const int64_t shape[] = {2}, strides[] = {8};
  const auto view = [&](Four& values) {
    return Tensor{reinterpret_cast<std::byte*>(&values), DType::Int32, shape, strides, on_device};
  };
  const Tensor input = view(x), output = view(y);
  session.run(session.program().method("forward"), {&input, 1}, {&output, 1}, {}, nullptr, add);
}

void loses_its_state_to_a_late_failure(Session& session) {
  const Method& step = session.program().method("step");
  const auto fails = [](const HostStep&, const Call& call) {
    *reinterpret_cast<int32_t*>(call.storage.flag) = 1;
  };
  const int64_t shape[] = {2}, strides[] = {8};
  Four saved{5, 6, 7, 8}, found{};
  const Tensor from{reinterpret_cast<std::byte*>(&saved), DType::Int32, shape, strides},
      to{reinterpret_cast<std::byte*>(&found), DType::Int32, shape};
  session.run(step, {}, {}, {}, nullptr, fails);
  CHECK_THROWS(session.get_state({&to, 1}), "in an earlier call");
  CHECK_THROWS(session.get_state({&to, 1}), "half updated");
  CHECK_THROWS(session.run(step, {}, {}, {}, nullptr, fails), "half updated");
  session.set_state({&from, 1});
  session.get_state({&to, 1});
  CHECK(found == Four{5, 7, 0, 0});
}

}  // namespace

int main() {
  auto weight = std::make_shared<Four>(Four{10, 20, 30, 40});
  const auto* bytes = reinterpret_cast<const std::byte*>(weight.get());
  const auto program = std::make_shared<Program>(Bundle{kHeader, {{{weight, bytes}, sizeof(Four)}}},
                                                 std::make_shared<SeparateDevice>());
  CHECK(weight.use_count() == 1);
  CHECK(program->blob(0).view() == Blob{{weight, bytes}, sizeof(Four)}.view());

  Session session(program);
  Four x{}, y{};
  for (const bool on_device : {false, true}) {
    x = {1, 2, 3, 4};
    y = {};
    run(session, x, y, on_device);
    CHECK(x == Four{-1, 2, -3, 4});
    CHECK(y == Four{11, 0, 23, 0});
  }

  // A call that does not wait leaves the flag to whatever comes next, which raises once.
  run(session, x, y, true);
  CHECK_THROWS(session.synchronize(), "in an earlier call");
  session.synchronize();
  x = {-1, 0, 0, 0};
  run(session, x, y, true);
  CHECK_THROWS(run(session, x, y, true), "in an earlier call");
  run(session, x, y, false);
  CHECK_THROWS(run(session, x, y, false), "in this call");
  loses_its_state_to_a_late_failure(session);  // So far, no method that failed wrote state.
  return check::failed;
}
