#include "core/session.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>
#include <tuple>

#include "core/control_flow.h"
#include "core/error.h"
#include "core/signature.h"

namespace fuseline {

Session::Session(std::shared_ptr<const Program> program) : program_(std::move(program)) {
  const Plan& plan = program_->plan();
  Device& device = program_->device();
  device.refuse_if_inherited();
  const auto allocate = [&](int64_t bytes, bool visible) -> std::byte* {
    if (bytes == 0) return nullptr;
    memory_.push_back(visible ? device.allocate_visible(bytes) : device.allocate(bytes));
    return memory_.back().get();
  };
  storage_.arena = allocate(plan.arena_bytes, false);
  storage_.workspace = allocate(plan.workspace_bytes, false);
  storage_.flag = allocate(sizeof(int32_t), true);
  std::memset(storage_.flag, 0, sizeof(int32_t));
  for (size_t i = 0; i < plan.weights.size(); ++i) storage_.weights.push_back(program_->weight(i));
  for (const Plan::State& state : plan.states) {
    storage_.states.push_back(allocate(state.bytes, state.visible));
  }
  executor_ = program_->executable().executor();
  reset();
  if (!plan.random_state) return;
  std::random_device entropy;
  seed(std::uniform_int_distribution<uint64_t>()(entropy));
}

Session::~Session() {
  if (program_->device().inherited()) {
    std::ignore = executor_.release();  // It would wait for work that runs in the parent.
    return;
  }
  try {
    executor_->wait();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a device that has failed runs nothing.
  }
}

void Session::run(const Method& method, std::span<const Tensor> inputs,
                  std::span<const Tensor> outputs, Symbols scalars, Stream stream,
                  const HostHandler& host, const Poll& poll) {
  const auto turn = take_turn();
  symbols_.resize(method.symbols.size() + method.counters);
  bind_symbols(method, inputs, symbols_, scalars);
  check_outputs(method, outputs, symbols_);
  check_apart(method, inputs, outputs, spans_);
  raise_flag("an earlier call");
  check_state_is_valid();
  stage(inputs, outputs);

  // An executor plans a call before it runs any step, and a failure until then costs no state.
  bool begun = false;
  const HostHandler on_host_step = [&begun, &host](const HostStep& step, const Call& call) {
    begun = true;
    host(step, call);
  };
  const Poll on_poll = [&begun, &poll] {
    begun = true;
    poll();
  };

  const size_t count = inputs.size();
  const std::span addresses(addresses_);
  const auto ins = addresses.first(count), outs = addresses.subspan(count);
  const Call call{method, method.steps, storage_, symbols_, ins, outs, on_host_step, on_poll};
  const bool blocks = program_->device().info().uses_host_memory ||
                      !std::ranges::all_of(inputs, &Tensor::on_device) ||
                      !std::ranges::all_of(outputs, &Tensor::on_device);
  writes_unchecked_ |= method.writes_state;
  try {
    enqueue(*executor_, stream, [&] {
      if (seed_) {
        const auto bytes = std::as_bytes(std::span(&*seed_, 1));
        executor_->post(storage_.states[*program_->plan().random_state], bytes.data(),
                        bytes.size());
        seed_.reset();
      }
      for (size_t i = 0; i < count; ++i) staging_[i].copy_in(*executor_, inputs[i]);
      method.nests ? run_nested(*executor_, call, symbols_) : executor_->run(call);
      begun = true;
      for (size_t i = 0; i < count; ++i) {
        if (method.inputs[i].mutated) staging_[i].copy_out(*executor_, inputs[i]);
      }
      for (size_t i = 0; i < outputs.size(); ++i) {
        staging_[count + i].copy_out(*executor_, outputs[i]);
      }
    });
    if (blocks) executor_->wait();
  } catch (...) {
    if (begun && method.writes_state) invalidate_state();
    if (blocks) take_flag();  // This call has raised, so the next one should not.
    throw;
  }
  if (!blocks) return;
  raise_flag("this call");
  writes_unchecked_ = false;
}

void Session::prepare(const Method& method) {
  constexpr int samples = 48;  // In equal ratios from the least sizes to the greatest.
  const auto turn = take_turn();
  const HostHandler no_host;
  const Poll no_poll;
  std::vector<int64_t> sizes(method.symbols.size());
  for (int sample = 0; sample <= (sizes.empty() ? 0 : samples); ++sample) {
    std::ranges::transform(method.symbols, sizes.begin(), [&](const Symbol& symbol) {
      const auto least = static_cast<double>(std::max<int64_t>(symbol.min, 1));
      const double range = static_cast<double>(symbol.max) / least;
      const int64_t size = std::llround(least * std::pow(range, 1.0 * sample / samples));
      return std::min(size, symbol.max);
    });
    executor_->prepare({method, method.steps, storage_, sizes, {}, {}, no_host, no_poll});
  }
}

std::unique_lock<Turns> Session::take_turn() {
  program_->device().refuse_if_inherited();
  return std::unique_lock(turns_);
}

void Session::stage(std::span<const Tensor> inputs, std::span<const Tensor> outputs) {
  const size_t count = inputs.size();
  addresses_.resize(count + outputs.size());
  if (staging_.size() < addresses_.size()) staging_.resize(addresses_.size());
  for (size_t i = 0; i < addresses_.size(); ++i) {
    const Tensor& tensor = i < count ? inputs[i] : outputs[i - count];
    addresses_[i] = staging_[i].prepare(program_->device(), *executor_, tensor);
  }
}

void Session::initialise(size_t index) {
  const Plan::State& state = program_->plan().states[index];
  if (state.bytes == 0 || index == program_->plan().random_state) return;
  std::byte* const memory = storage_.states[index];
  const Blob initial = state.blob ? program_->blob(*state.blob) : Blob{};
  if (state.visible && state.blob) {
    std::memcpy(memory, initial.data.get(), state.bytes);
  } else if (state.visible) {
    std::memset(memory, 0, state.bytes);
  } else if (state.blob) {
    executor_->upload(memory, initial.data.get(), state.bytes);
  } else {
    executor_->zero(memory, state.bytes);
  }
}

void Session::write_blobs(Program& program, std::span<Session* const> sessions,
                          std::span<const NewBlob> blobs, Stream stream) {
  std::vector<std::unique_lock<Turns>> turns;
  for (Session* session : sessions) {
    turns.push_back(session->take_turn());
    session->executor_->wait();
  }
  program.write_blobs(blobs, stream);
  if (sessions.empty()) return;
  Session& first = *sessions.front();
  enqueue(*first.executor_, nullptr, [&] {
    for (size_t i = 0; i < program.plan().states.size(); ++i) {
      const auto blob = program.plan().states[i].blob;
      if (blob && std::ranges::count(blobs, *blob, &NewBlob::index) > 0) first.initialise(i);
    }
  });
  first.executor_->wait();
}

void Session::seed(uint64_t seed) {
  const auto turn = take_turn();
  if (program_->plan().random_state) seed_ = seed;
}

void Session::reset() {
  const auto turn = take_turn();
  const Plan& plan = program_->plan();
  executor_->wait();  // The host writes a visible state by itself, out of the stream's order.
  enqueue(*executor_, nullptr, [&] {
    for (size_t i = 0; i < plan.states.size(); ++i) initialise(i);
    if (storage_.workspace) executor_->zero(storage_.workspace, plan.workspace_bytes);
  });
  executor_->wait();
  take_flag();
  state_is_valid_ = true;
  writes_unchecked_ = false;
}

void Session::get_state(std::span<const Tensor> tensors, Stream stream) {
  const auto turn = take_turn();
  check_state(program_->plan(), tensors, true);
  std::vector<Staging> states = stage_state(tensors);
  executor_->wait();
  raise_flag("an earlier call");
  check_state_is_valid();
  enqueue(*executor_, stream, [&] {
    for (size_t i = 0; i < tensors.size(); ++i) states[i].copy_out(*executor_, tensors[i]);
  });
  executor_->wait();
}

void Session::set_state(std::span<const Tensor> tensors, Stream stream) {
  const auto turn = take_turn();
  check_state(program_->plan(), tensors, false);
  std::vector<Staging> states = stage_state(tensors);
  enqueue(*executor_, stream, [&] {
    if (!tensors.empty()) invalidate_state();  // Until the last copy has succeeded.
    for (size_t i = 0; i < tensors.size(); ++i) states[i].copy_in(*executor_, tensors[i]);
  });
  executor_->wait();
  take_flag();
  state_is_valid_ = true;
  writes_unchecked_ = false;
}

std::vector<Staging> Session::stage_state(std::span<const Tensor> tensors) const {
  std::vector<Staging> states;
  states.reserve(tensors.size());
  for (size_t i = 0; i < storage_.states.size(); ++i) {
    if (i == program_->plan().random_state) continue;
    const Memory borrowed(Memory(), storage_.states[i]);
    states.push_back(Staging::onto(borrowed, program_->device(), tensors[states.size()]));
  }
  return states;
}

void Session::invalidate_state() {
  if (!program_->plan().generation) state_is_valid_ = false;
}

void Session::check_state_is_valid() const {
  if (state_is_valid_) return;
  fail("An earlier call failed or was interrupted, and may have left the state half updated.\n",
       "Call reset() or set_state() first.");
}

void Session::synchronize(const char* which) {
  const auto turn = take_turn();
  executor_->wait();
  raise_flag(which);
  writes_unchecked_ = false;
}

bool Session::idle() {
  const auto turn = take_turn();
  return executor_->idle();
}

void Session::check() {
  const auto turn = take_turn();
  // Metal goes on after a step that has failed.
  if (program_->device().info().uses_host_memory) executor_->idle();
  raise_flag("an earlier call");
}

void Session::post(std::byte* device, std::span<const std::byte> host) {
  const auto turn = take_turn();
  enqueue(*executor_, nullptr, [&] { executor_->post(device, host.data(), host.size()); });
}

void Session::upload(std::byte* device, std::span<const std::byte> host) {
  const auto turn = take_turn();
  enqueue(*executor_, nullptr, [&] { executor_->upload(device, host.data(), host.size()); });
}

void Session::download(std::span<std::byte> host, const std::byte* device) {
  const auto turn = take_turn();
  enqueue(*executor_, nullptr, [&] { executor_->download(host.data(), device, host.size()); });
}

bool Session::take_flag() {
  auto* flag = reinterpret_cast<volatile int32_t*>(storage_.flag);
  if (*flag == 0) return false;
  *flag = 0;
  if (writes_unchecked_) invalidate_state();
  return true;
}

void Session::raise_flag(const char* when) {
  if (!take_flag()) return;
  fail("An index was out of range, an integer was divided by zero or an assertion failed in ", when,
       ", so its results are not valid.\nCheck the token ids, positions or other indices among "
       "its inputs.",
       state_is_valid_ ? "" : " The state is lost, so call reset() or set_state().");
}

void Session::refuse_host_step(const HostStep& step, const Call& /*call*/) {
  fail("The program needs PyTorch to run ", step.op,
       ". Run it from Python, or compile with fallback=\"error\" to find such operators.");
}

}  // namespace fuseline
