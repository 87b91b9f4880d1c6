#include "core/variants.h"

#include <algorithm>
#include <tuple>

#include "core/json.h"

namespace fuseline {
namespace {

void for_each_kernel(auto& plan, const auto& visit) {
  for (auto& method : plan.methods) {
    for_each_step(method.steps, [&](auto& step) {
      if (auto* kernel = std::get_if<KernelStep>(&step.work)) visit(*kernel);
    });
  }
}

bool can_launch(const KernelStep& step, const Plan& plan, const Device& device) {
  return plan.arch == device.info().arch || device.can_launch(step, plan.arch);
}

// Returns how many modules it changed.
size_t make_portable(Plan& plan, const Device& device) {
  const auto module_of = [&](const KernelStep& step) -> Plan::Module& {
    return plan.modules[plan.kernels[step.kernel].module];
  };
  for_each_kernel(plan, [&](const KernelStep& step) {
    if (step.portable && !can_launch(step, plan, device)) module_of(step).portable = true;
  });
  for_each_kernel(plan, [&](KernelStep& step) {
    if (!step.portable || !module_of(step).portable) return;
    static_cast<LaunchSizes&>(step) = *step.portable;
    step.portable.reset();
    step.tensor_maps.clear();
  });
  return std::ranges::count(plan.modules, true, &Plan::Module::portable);
}

}  // namespace

std::vector<Variant> variants_for(const Bundle& bundle, const Device& device) {
  std::vector<int64_t> sizes;
  sizes.reserve(bundle.blobs.size());
  for (const Blob& blob : bundle.blobs) sizes.push_back(static_cast<int64_t>(blob.size));
  std::vector<Variant> found;
  std::string targets;
  try {
    const Json header = Json::parse(bundle.header);
    const auto variants = header["variants"].items();
    if (variants.empty()) fail("it has no variant");
    for (size_t i = 0; i < variants.size(); ++i) {
      const std::string& target = variants[i]["target"].string();
      targets += concat(i == 0 ? "" : " and ", target);
      if (target == device.info().target) found.push_back({i, parse_plan(variants[i], sizes)});
    }
  } catch (const Error& error) {
    fail<BadFile>("The program is malformed: ", error.what(), ".");
  }
  if (found.empty()) {
    fail("The program was compiled for ", targets, ", and cannot run on ", device.info().name,
         ". Compile the model for that device.");
  }
  for (Variant& variant : found) variant.portable_modules = make_portable(variant.plan, device);
  std::ranges::sort(found, {}, [&](const Variant& variant) {
    const std::string& arch = variant.plan.arch;
    return std::tuple(arch != device.info().arch, variant.portable_modules, !device.accepts(arch),
                      variant.index);
  });
  return found;
}

bool can_launch(const Plan& plan, const Device& device) {
  bool all = true;
  for_each_kernel(plan, [&](const KernelStep& step) { all &= can_launch(step, plan, device); });
  return all;
}

}  // namespace fuseline
