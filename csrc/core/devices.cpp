#include "core/devices.h"

#include <algorithm>
#include <charconv>

#include "core/error.h"
#include "core/json.h"
#include "cpu/cpu.h"
#include "cuda/cuda.h"
#include "metal/metal.h"

namespace fuseline {
namespace {

[[noreturn]] void refuse(std::string_view target) {
  fail<BadInput>("There is no target '", target, "'. Use 'cuda', 'metal' or 'cpu'.");
}

std::vector<std::string> targets_of(const Bundle& bundle) try {
  const Json header = Json::parse(bundle.header);
  std::vector<std::string> targets;
  for (const Json& variant : header["variants"].items())
    targets.push_back(variant["target"].string());
  return targets;
} catch (const Error& error) {
  fail<BadFile>("The program is malformed: ", error.what(), ".");
}

}  // namespace

std::shared_ptr<Device> open_device(std::string_view target, int ordinal) {
  if (target == "cpu") return cpu::open();
  if (target == "cuda") return cuda::open(ordinal);
  if (target == "metal") return metal::open();
  refuse(target);
}

std::shared_ptr<Device> open_device_named(std::string_view name) {
  if (!name.starts_with("cuda:")) return open_device(name);
  int ordinal = 0;
  const char* end = name.data() + name.size();
  const auto [stop, error] = std::from_chars(name.data() + sizeof("cuda"), end, ordinal);
  if (error != std::errc() || stop != end) refuse(name);
  return cuda::open(ordinal);
}

std::pair<std::string, std::string> best_device(const Bundle& bundle) {
  const std::vector<std::string> targets = targets_of(bundle);
  const auto has = [&](const char* target) { return std::ranges::count(targets, target) > 0; };
  // Looking for a GPU starts its driver, so the bundle is asked first.
  const auto [cards, warning] = has("cuda") ? cuda::usable_devices() : cuda::Devices{};
  if (!cards.empty()) return {cards.front(), ""};
  if (has("metal") && metal::is_present()) return {"metal", warning};
  if (has("cpu") || !(has("cuda") || has("metal"))) return {"cpu", warning};
  if (has("cuda")) return {"cuda", ""};
  if (metal::build_kind() == "emulated") {
    fail("The program needs Metal, which this build only emulates.\n",
         "Pass device=\"metal\" to run it on the emulator.");
  }
  return {"metal", ""};
}

std::string build_module(std::string_view target, std::string_view arch, std::string_view source) {
  if (target == "cpu") return cpu::build(source, arch, arch);
  if (target == "cuda") return cuda::build(source, arch);
  if (target == "metal") return std::string(source);  // Metal compiles it when it is loaded.
  refuse(target);
}

}  // namespace fuseline
