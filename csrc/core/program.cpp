#include "core/program.h"

#include <algorithm>

#include "core/error.h"
#include "core/extents.h"
#include "core/system.h"
#include "core/variants.h"

namespace fuseline {
namespace {

constexpr size_t kWeightAlignment = 256;

Memory host_memory(size_t bytes) {
  return {new std::byte[bytes], std::default_delete<std::byte[]>()};
}

}  // namespace

Program::Program(Bundle bundle, std::shared_ptr<Device> device)
    : device_(std::move(device)), bundle_(std::move(bundle)) {
  device_->refuse_if_inherited();
  load_best_variant();
  place_weights();
  if (!device_->info().uses_host_memory) release_weight_blobs();
}

void Program::load_best_variant() {
  const Device::Info& info = device_->info();
  const std::string remedy = concat("Compile the model on this device, or build it with \"",
                                    info.target, ":", info.arch, "\" among its targets.");
  std::string archs;
  for (Variant& variant : variants_for(bundle_, *device_)) {
    variant_ = variant.index;
    plan_ = std::move(variant.plan);
    archs += concat(archs.empty() ? "" : " and ", plan_.arch);
    check_largest_sizes();
    if (!can_launch(plan_, *device_) || !load_kernels()) continue;
    if (variant.portable_modules > 0) {
      warning_ = concat("The program was built for ", plan_.arch, ". On this ", info.arch, ", ",
                        variant.portable_modules, " of its ", plan_.modules.size(),
                        " kernels take a portable form, which is slower.\n", remedy);
    }
    return;
  }
  fail("The program was built for ", archs, ", and its kernels need instructions or shared memory ",
       "that this ", info.arch, " lacks.\n", remedy);
}

// Other sizes are checked when a call first has them.
void Program::check_largest_sizes() const {
  for (const Method& method : plan_.methods) {
    std::vector<int64_t> sizes(method.symbols.size());
    std::ranges::transform(method.symbols, sizes.begin(), &Symbol::max);
    const auto holds = [&](const Requirement& rule) { return rule.holds(sizes) > 0; };
    if (std::ranges::all_of(method.requirements, holds)) check_extents(method.steps, sizes);
  }
}

bool Program::load_kernels() {
  std::string why;
  if (!device_->accepts(plan_.arch) ||
      std::ranges::any_of(plan_.modules, &Plan::Module::portable)) {
    why = concat("were built for ", plan_.arch, ", and this device is ", device_->info().arch);
  } else {
    try {
      load_modules(false);
      return true;
    } catch (const BadBinary& error) {
      why = concat("do not load here (", error.what(), ")");
    }
  }
  try {
    load_modules(true);
    return true;
  } catch (const Unsupported&) {
    return false;
  } catch (const Error& error) {
    fail("The program's kernels ", why, ". Building them again failed:\n", error.what());
  }
}

void Program::load_modules(bool from_source) {
  std::vector<std::string> binaries(plan_.modules.size());
  parallel_for(binaries.size(), [&](size_t i) {
    const Plan::Module& module = plan_.modules[i];
    if (module.binary && !from_source) {
      binaries[i] = bundle_.blobs[*module.binary].view();
      return;
    }
    const char* form = module.portable ? "#define FL_PORTABLE\n" : "";
    binaries[i] = device_->build(concat(form, bundle_.blobs[module.source].view()), plan_.arch);
  });
  executable_ = device_->load(plan_, binaries);
}

void Program::place_weights() {
  weights_.resize(plan_.weights.size());
  std::vector<std::pair<size_t, size_t>> uploads;  // A weight and its offset.
  size_t total = 0;
  for (size_t i = 0; i < weights_.size(); ++i) {
    const Blob& blob = bundle_.blobs[plan_.weights[i].blob];
    if (blob.size == 0) continue;
    if (blob.data) weights_[i] = device_->adopt(blob);
    if (!weights_[i]) {
      uploads.emplace_back(i, total);
      total += (blob.size + kWeightAlignment - 1) / kWeightAlignment * kWeightAlignment;
    }
  }
  if (uploads.empty()) return;

  // One allocation, so that the device can map it with large pages.
  const Memory memory = device_->allocate(total);
  const auto executor = executable_->executor();
  enqueue(*executor, nullptr, [&] {
    for (const auto& [index, offset] : uploads) {
      const Blob& blob = bundle_.blobs[plan_.weights[index].blob];
      weights_[index] = Memory(memory, memory.get() + offset);
      if (blob.data) executor->upload(weight(index), blob.data.get(), blob.size);
    }
  });
  executor->wait();
}

void Program::release_weight_blobs() {
  for (const Plan::Weight& weight : plan_.weights) {
    const auto initialises = [&](const Plan::State& state) { return state.blob == weight.blob; };
    if (std::ranges::none_of(plan_.states, initialises)) bundle_.blobs[weight.blob].data.reset();
  }
}

const Memory* Program::weight_of_blob(size_t index) const {
  const auto owner = std::ranges::find(plan_.weights, index, &Plan::Weight::blob);
  return owner == plan_.weights.end() ? nullptr : &weights_[owner - plan_.weights.begin()];
}

Blob Program::blob(size_t index) const {
  const Blob& blob = bundle_.blobs.at(index);
  if (blob.data || blob.size == 0) return blob;
  const Memory& weight = *weight_of_blob(index);
  if (device_->info().uses_host_memory) return {weight, blob.size};
  const Memory copy = host_memory(blob.size);
  const auto executor = executable_->executor();
  enqueue(*executor, nullptr, [&] { executor->download(copy.get(), weight.get(), blob.size); });
  executor->wait();
  return {copy, blob.size};
}

void Program::write_blobs(std::span<const NewBlob> blobs, Stream stream) {
  device_->refuse_if_inherited();
  const auto executor = executable_->executor();
  enqueue(*executor, stream, [&] {
    for (const auto& [index, data, on_device] : blobs) {
      Blob& blob = bundle_.blobs.at(index);
      if (blob.size == 0) continue;
      const Memory* weight = weight_of_blob(index);
      const Memory to = weight ? *weight : host_memory(blob.size);
      const int64_t size = static_cast<int64_t>(blob.size), step = 1;
      const auto bytes = [&](const std::byte* start) {
        return Tensor{const_cast<std::byte*>(start), DType::UInt8, {&size, 1}, {&step, 1}, true};
      };
      if (!weight) {
        std::copy_n(data, blob.size, to.get());
      } else if (on_device) {
        executor->copy(bytes(to.get()), bytes(data));
      } else {
        executor->upload(to.get(), data, blob.size);
      }
      blob = {weight ? nullptr : to, blob.size};
    }
  });
  executor->wait();
}

const Method& Program::method(std::string_view name) const {
  std::string names;
  for (const Method& method : plan_.methods) {
    if (method.name == name) return method;
    names += concat(names.empty() ? "'" : ", '", method.name, "'");
  }
  fail<BadInput>("The program has no method '", name, "'. It has ", names, ".");
}

}  // namespace fuseline
