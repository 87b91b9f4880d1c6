// The fuzz target. By its first byte, an input is a .npy file, a .fuse file, or else a header,
// which is put in a sound file so as to get past the checksums. What loads is called, on a device
// that runs no code but touches what the steps point to.
#include "target.h"

#include <algorithm>
#include <cstring>

#include "core/crc32c.h"
#include "core/error.h"
#include "core/extents.h"
#include "core/generator.h"
#include "core/layout.h"
#include "run/npy.h"

using namespace fuseline;

namespace {

constexpr size_t kMaxBytes = 1 << 16, kSection = 16 << 10, kSectionBytes = 512;

class DryExecutor final : public Executor {
  void begin(Stream) override {}
  void end() noexcept override {}
  void wait() override {}
  bool idle() override { return true; }
  void upload(std::byte* to, const std::byte* from, size_t bytes) override {
    memcpy(to, from, bytes);
  }
  void download(std::byte* to, const std::byte* from, size_t bytes) override {
    memcpy(to, from, bytes);
  }
  void zero(std::byte* to, size_t bytes) override { memset(to, 0, bytes); }
  void copy(const Tensor& to, const Tensor& from) override { copy_on_host(to, from); }

  void run(const Call& call) override {
    const auto touch = [&](const Ref& ref, int64_t bytes) {
      if (ref.is_callers()) return;  // They are as large as this call's sizes, not the largest.
      const volatile auto* start = reinterpret_cast<const char*>(call.address(ref));
      if (bytes > 0) sum_ += start[0] + start[bytes - 1];
    };
    const auto touch_all = [&](const Ref& ref, DType dtype, std::span<const Expr> shape) {
      touch(ref, bytes_of({nullptr, dtype, evaluate(shape, call.symbols)}));
    };
    check_extents(call.steps, call.symbols);
    for (const Step& step : call.steps) {
      if (!step.runs(call.symbols)) continue;
      if (const auto* kernel = std::get_if<KernelStep>(&step.work)) {
        for (const Ref& ref : kernel->buffers) touch(ref, ref.offset.is_constant() ? ref.bytes : 0);
        evaluate(kernel->scalars, call.symbols);
      } else if (const auto* conv = std::get_if<ConvStep>(&step.work)) {
        touch_all(conv->x, conv->dtype, conv->x_shape);
        touch_all(conv->out, conv->dtype, conv->out_shape);
      } else if (const auto* host = std::get_if<HostStep>(&step.work)) {
        for (const auto& [ref, dtype, shape] : host->inputs) touch_all(ref, dtype, shape);
      }
    }
    ++reached.calls;
  }

  int sum_ = 0;
};

class DryDevice final : public Device, Executable {
  const Info& info() const override { return info_; }
  Memory allocate(size_t bytes) override {
    if (bytes > kMaxBytes) fail<OutOfMemory>("Too large to fuzz.");
    return {new std::byte[bytes](), std::default_delete<std::byte[]>()};
  }
  Memory allocate_visible(size_t bytes) override { return allocate(bytes); }
  bool accepts(std::string_view arch) const override { return arch == info_.arch; }
  std::string build(std::string_view source, std::string_view /*arch*/) const override {
    return std::string(source);
  }
  std::unique_ptr<Executable> load(const Plan&, std::span<const std::string>) override {
    return std::unique_ptr<Executable>(new DryDevice);
  }
  std::unique_ptr<Executor> executor() const override { return std::make_unique<DryExecutor>(); }

  Info info_{"cpu", "cpu", "dry", 1, true};
};

void call(Session& session, const Method& method, int64_t Symbol::* bound) {
  std::vector<int64_t> symbols;
  for (const Symbol& symbol : method.symbols) symbols.push_back(symbol.*bound);
  std::vector<std::vector<int64_t>> shapes;
  std::vector<Memory> memory;
  const auto tensors = [&](const std::vector<Port>& ports) {
    std::vector<Tensor> result;
    for (const Port& port : ports) {
      const auto& shape = shapes.emplace_back(evaluate(port.shape, symbols));
      if (std::ranges::any_of(shape, [](int64_t size) { return size < 0; })) fail("No host can.");
      Tensor& tensor = result.emplace_back(Tensor{nullptr, port.dtype, shape});
      if (bytes_of(tensor) > port.max_bytes) std::abort();
      tensor.data =
          memory.emplace_back(session.program().device().allocate(bytes_of(tensor))).get();
    }
    return result;
  };
  std::vector<int64_t> scalars;
  for (const Symbol& symbol : method.symbols) {
    if (!symbol.input) scalars.push_back(symbol.*bound);
  }
  const HostHandler no_host;
  int polls = 0;
  session.run(method, tensors(method.inputs), tensors(method.outputs), scalars, nullptr, no_host,
              [&] {
                if (++polls > 100) fail<Interrupted>("A loop may never end.");
              });
}

// With the largest source or picture, if it takes one. No token comes, so it stops at the start.
void generate(const std::shared_ptr<Session>& session) {
  const std::vector<Method>& methods = session->program().plan().methods;
  Generator generator(session);
  const Generation& limits = generator.model().limits();
  GenerationOptions options{.max_new_tokens = 2};
  std::vector<Memory> memory;
  for (const Method& method : methods) {
    if (method.name != "encode" && method.name != "picture") continue;
    for (const Port& port : method.inputs) {
      if (port.name == "place") continue;
      const Memory& data =
          memory.emplace_back(session->program().device().allocate(port.max_bytes));
      options.inputs[port.name] = {data.get(), port.dtype, port.max_shape};
    }
  }
  Texts prompts{{0, 0, 0}};
  if (limits.pictures) prompts[0][1] = limits.pictures->token;
  if (limits.source) prompts.clear();
  generator.logits(prompts, options.inputs, [] {});
  generator.add(std::make_shared<Job>(generator.model(), prompts, options));
  generator.advance([] {});
}

void load(std::string_view file) try {
  const Blob blob{{reinterpret_cast<const std::byte*>(file.data()), [](const std::byte*) {}},
                  file.size()};
  const auto program =
      std::make_shared<Program>(unpack_bundle(blob), std::make_shared<DryDevice>());
  ++reached.programs;
  const auto session = std::make_shared<Session>(program);
  if (program->plan().generation) generate(session);
  for (const Method& method : program->plan().methods) {
    for (const auto bound : {&Symbol::max, &Symbol::min}) call(*session, method, bound);
  }
} catch (const Error&) {
}

// The blob section is zeros, so a seed can state its checksums.
std::string sound_file(std::string_view header) {
  const uint32_t words[] = {2, crc32c(header)};
  const uint64_t sizes[] = {header.size(), kSection, kSectionBytes};
  std::string file = "FUSELINE";
  file.append(reinterpret_cast<const char*>(words), sizeof(words));
  file.append(reinterpret_cast<const char*>(sizes), sizeof(sizes));
  file.append(header).resize(kSection + kSectionBytes);
  return file;
}

void read_array(std::string_view file) try {
  npy::Array array = npy::parse(file);
  ++reached.arrays;
  array.strides.clear();
  const std::string saved = npy::format(array);
  const npy::Array again = npy::parse(saved);
  if (again.dtype != array.dtype || again.shape != array.shape || again.data != array.data)
    std::abort();
} catch (const std::runtime_error&) {
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  [[maybe_unused]] static const int one_thread = setenv("FUSELINE_THREADS", "1", 1);
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  if (input.starts_with("\x93")) {
    read_array(input);
  } else {
    load(input.starts_with("F") ? input : std::string_view(sound_file(input)));
  }
  return 0;
}
