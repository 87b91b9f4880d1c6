// C++20 over fuseline.h, whose rules for lifetimes and threads hold here too. A failure throws
// fuseline::Error. What a callback throws comes out of the call that ran it.
//
//   fuseline::Session session(fuseline::Program("model.fuse"));
//   session.run({fuseline::tensor(x.data(), x_shape)}, {fuseline::tensor(y.data(), y_shape)});
#pragma once

#include <concepts>
#include <exception>
#include <functional>
#include <initializer_list>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "fuseline.h"

namespace fuseline::inline v1 {

using Tensor = fuseline_tensor;
using Port = fuseline_port;
using Method = fuseline_method;
using Sampling = fuseline_sampling;
using Token = fuseline_token;
using FallbackCall = fuseline_fallback_call;
// By the operator's name.
using Fallbacks = std::map<std::string, std::function<void(const FallbackCall&)>>;

class Error : public std::runtime_error {
 public:
  Error(fuseline_status status, const char* message) : runtime_error(message), status_(status) {}
  fuseline_status status() const { return status_; }

 private:
  fuseline_status status_;
};

namespace detail {

// Carries a fallback's exception past the C interface.
inline thread_local std::exception_ptr thrown;

inline void check(fuseline_status status) {
  if (status == FUSELINE_OK) return;
  if (thrown) std::rethrow_exception(std::exchange(thrown, nullptr));
  throw Error(status, fuseline_last_error());
}

inline const char* call_fallback(void* function, const FallbackCall* call) try {
  (*static_cast<Fallbacks::mapped_type*>(function))(*call);
  return nullptr;
} catch (...) {
  thrown = std::current_exception();
  return "it threw an exception";
}

constexpr fuseline_dtype dtype_of(const bool*) { return FUSELINE_BOOL; }
constexpr fuseline_dtype dtype_of(const uint8_t*) { return FUSELINE_UINT8; }
constexpr fuseline_dtype dtype_of(const int8_t*) { return FUSELINE_INT8; }
constexpr fuseline_dtype dtype_of(const int16_t*) { return FUSELINE_INT16; }
constexpr fuseline_dtype dtype_of(const int32_t*) { return FUSELINE_INT32; }
constexpr fuseline_dtype dtype_of(const int64_t*) { return FUSELINE_INT64; }
constexpr fuseline_dtype dtype_of(const float*) { return FUSELINE_FLOAT32; }
constexpr fuseline_dtype dtype_of(const double*) { return FUSELINE_FLOAT64; }

// A parameter that takes a container of tensors, or a list in braces.
struct Tensors : std::span<const Tensor> {
  using span::span;
  Tensors(std::initializer_list<Tensor> list) : span(list.begin(), list.size()) {}
};

}  // namespace detail

enum class On { Host, Device };

// A dense view. It borrows both `data` and `shape`.
inline Tensor tensor(const void* data, fuseline_dtype dtype, std::span<const int64_t> shape,
                     On where = On::Host) {
  return {const_cast<void*>(data), dtype, where == On::Device, shape.size(), shape.data(), nullptr};
}

template <class T>
Tensor tensor(const T* data, std::span<const int64_t> shape, On where = On::Host) {
  return tensor(data, detail::dtype_of(data), shape, where);
}

// A temporary shape would be gone before the view is used.
template <std::same_as<std::vector<int64_t>> Shape, class... Rest>
Tensor tensor(const void*, fuseline_dtype, Shape&&, Rest...) = delete;
template <class T, std::same_as<std::vector<int64_t>> Shape, class... Rest>
Tensor tensor(const T*, Shape&&, Rest...) = delete;

// Weights and kernels on one device. Copies share them.
class Program {
 public:
  explicit Program(const std::string& path, const std::string& device = "auto",
                   Fallbacks fallbacks = {}) {
    load(std::move(fallbacks),
         [&](auto... rest) { return fuseline_load(path.c_str(), device.c_str(), rest...); });
  }

  // `file` must outlive the program, its copies and its sessions.
  explicit Program(std::span<const std::byte> file, const std::string& device = "auto",
                   Fallbacks fallbacks = {}) {
    load(std::move(fallbacks), [&](auto... rest) {
      return fuseline_load_memory(file.data(), file.size(), device.c_str(), rest...);
    });
  }

  template <std::same_as<std::vector<std::byte>> File, class... Rest>
  explicit Program(File&&, Rest...) = delete;

  std::string device() const { return fuseline_device(handle_.get()); }

  std::span<const Method> methods() const {
    size_t count = 0;
    const Method* first = fuseline_methods(handle_.get(), &count);
    return {first, count};
  }

  std::span<const Port> states() const {
    size_t count = 0;
    const Port* first = fuseline_states(handle_.get(), &count);
    return {first, count};
  }

  std::span<const fuseline_counted_axis> counted_axes(size_t method = 0) const {
    size_t count = 0;
    const fuseline_counted_axis* first = fuseline_counted_axes(handle_.get(), method, &count);
    return {first, count};
  }

  // The position of a method, which `run`, `enqueue` and `output_shape` take.
  size_t method(const std::string& name) const {
    size_t index = 0;
    detail::check(fuseline_find_method(handle_.get(), name.c_str(), &index));
    return index;
  }

  std::vector<int64_t> output_shape(detail::Tensors inputs, size_t output,
                                    size_t method = 0) const {
    const auto all = methods();
    const bool exists = method < all.size() && output < all[method].output_count;
    std::vector<int64_t> shape(exists ? all[method].outputs[output].rank : 0);
    detail::check(fuseline_output_shape(handle_.get(), method, inputs.data(), inputs.size(), output,
                                        shape.data()));
    return shape;
  }

  // The text of a language model's tokenizer.json, if the file has it.
  std::optional<std::string_view> tokenizer() const {
    size_t size = 0;
    const char* text = fuseline_tokenizer(handle_.get(), &size);
    return text ? std::optional(std::string_view(text, size)) : std::nullopt;
  }

  // It may be a part of a UTF-8 character.
  std::string_view token_bytes(int64_t token) const {
    size_t size = 0;
    if (const char* bytes = fuseline_token_bytes(handle_.get(), token, &size)) return {bytes, size};
    throw Error(FUSELINE_BAD_ARGUMENT,
                tokenizer() ? "The model has no such token." : "The file has no tokenizer.");
  }

 private:
  friend class Session;

  template <class Load>
  void load(Fallbacks fallbacks, const Load& load_with) {
    fallbacks_ = std::make_shared<Fallbacks>(std::move(fallbacks));
    std::vector<fuseline_fallback> table;
    for (auto& [name, function] : *fallbacks_) {
      table.push_back({name.c_str(), detail::call_fallback, &function});
    }
    fuseline_program* handle = nullptr;
    detail::check(load_with(table.data(), table.size(), &handle));
    handle_.reset(handle, fuseline_program_free);
  }

  std::shared_ptr<Fallbacks> fallbacks_;
  std::shared_ptr<fuseline_program> handle_;
};

// Says which tokens may come next, as fuseline_constraint does.
class Constraint {
 public:
  virtual ~Constraint() = default;
  virtual void fill(std::span<uint32_t> mask) = 0;
  virtual void accept(int64_t /*token*/) {}
};

// As fuseline_request. What it borrows has to last only until it is submitted.
struct Request {
  std::span<const int64_t> prompt{};
  int64_t max_new_tokens = 64;
  Sampling sampling{};
  const char* config = nullptr;
  std::span<const fuseline_input> inputs{};
  std::optional<int32_t> logprobs{};  // How many of the likeliest tokens come with each.
  std::shared_ptr<Constraint> constraint{};
};

// The tokens of a request, as they come. Destroying it cancels the request.
//
//   Reply reply = session.submit({.prompt = ids});
//   while (const auto token = reply.next()) show(token->id);
class Reply {
 public:
  // Waits for a token, or for the end.
  std::optional<Token> next() {
    Token token;
    return take(true, token) ? std::optional(token) : std::nullopt;
  }
  // Takes one that has arrived, and never waits.
  std::optional<Token> try_next() {
    Token token;
    return take(false, token) ? std::optional(token) : std::nullopt;
  }

  // Readable while a token has arrived, and from the end on.
  int descriptor() {
    int found = -1;
    detail::check(fuseline_reply_descriptor(state_->handle, &found));
    return found;
  }

  fuseline_progress progress() {
    fuseline_progress found{};
    detail::check(fuseline_reply_progress(state_->handle, &found));
    return found;
  }

  void cancel() noexcept { fuseline_reply_cancel(state_->handle); }

 private:
  friend class Session;

  struct State {
    ~State() { fuseline_reply_free(handle); }

    template <class Work>
    static const char* guard(void* context, const Work& work) try {
      work(*static_cast<State*>(context)->constraint);
      return nullptr;
    } catch (...) {
      static_cast<State*>(context)->thrown = std::current_exception();
      return "it threw an exception";
    }

    fuseline_reply* handle = nullptr;
    std::shared_ptr<Constraint> constraint;
    std::exception_ptr thrown;
  };

  Reply(fuseline_session* session, const Request& request) : state_(std::make_unique<State>()) {
    state_->constraint = request.constraint;
    const fuseline_constraint constraint{
        [](void* context, uint32_t* mask, size_t words) {
          return State::guard(context, [&](Constraint& own) { own.fill({mask, words}); });
        },
        [](void* context, int64_t token) {
          return State::guard(context, [&](Constraint& own) { own.accept(token); });
        },
        state_.get()};
    const fuseline_request plain{request.prompt.data(),
                                 request.prompt.size(),
                                 request.max_new_tokens,
                                 request.sampling,
                                 request.config,
                                 request.inputs.data(),
                                 request.inputs.size(),
                                 request.logprobs.has_value(),
                                 request.logprobs.value_or(0),
                                 request.constraint ? &constraint : nullptr};
    detail::check(fuseline_submit(session, &plain, &state_->handle));
  }

  bool take(bool waits, Token& token) {
    size_t count = 0;
    const fuseline_status status = fuseline_reply_read(state_->handle, waits, &token, 1, &count);
    if (status == FUSELINE_FAILED && state_->thrown) std::rethrow_exception(state_->thrown);
    detail::check(status);
    return count > 0;
  }

  std::unique_ptr<State> state_;
};

// Working memory and a copy of the state. It keeps its program alive, and can only be moved.
class Session {
 public:
  explicit Session(Program program) : program_(std::move(program)) {
    fuseline_session* handle = nullptr;
    detail::check(fuseline_session_create(program_.handle_.get(), &handle));
    handle_.reset(handle);
  }

  void run(detail::Tensors inputs, detail::Tensors outputs, void* stream = nullptr,
           size_t method = 0) {
    detail::check(fuseline_run(handle_.get(), method, inputs.data(), inputs.size(), outputs.data(),
                               outputs.size(), stream));
  }

  // Does not wait if all tensors are on a CUDA device.
  void enqueue(detail::Tensors inputs, detail::Tensors outputs, void* stream = nullptr,
               size_t method = 0) {
    detail::check(fuseline_enqueue(handle_.get(), method, inputs.data(), inputs.size(),
                                   outputs.data(), outputs.size(), stream));
  }

  void synchronize() { detail::check(fuseline_synchronize(handle_.get())); }
  void reset() { detail::check(fuseline_reset(handle_.get())); }
  void seed(uint64_t seed) { detail::check(fuseline_seed(handle_.get(), seed)); }

  // A tensor for each of the program's `states()`.
  void get_state(detail::Tensors tensors, void* stream = nullptr) {
    detail::check(fuseline_get_state(handle_.get(), tensors.data(), tensors.size(), stream));
  }
  void set_state(detail::Tensors tensors, void* stream = nullptr) {
    detail::check(fuseline_set_state(handle_.get(), tensors.data(), tensors.size(), stream));
  }

  // Stops the call in progress, from another thread or from a signal handler.
  void interrupt() noexcept { fuseline_interrupt(handle_.get()); }

  // `on_token` returns whether to go on. `config` is as in fuseline_generate_with.
  void generate(std::span<const int64_t> prompt, int64_t max_new_tokens,
                const std::function<bool(int64_t)>& on_token, const Sampling& sampling = {},
                const char* config = nullptr) {
    generate_from({}, prompt, max_new_tokens, on_token, sampling, config);
  }

  // The same, with further inputs, as in fuseline_generate_from.
  void generate_from(std::span<const fuseline_input> inputs, std::span<const int64_t> prompt,
                     int64_t max_new_tokens, const std::function<bool(int64_t)>& on_token,
                     const Sampling& sampling = {}, const char* config = nullptr) {
    std::exception_ptr thrown;
    auto stops = [&](int64_t token) {
      try {
        return !on_token(token);
      } catch (...) {
        thrown = std::current_exception();
        return true;
      }
    };
    const auto call = [](void* context, int64_t token) -> int {
      return (*static_cast<decltype(stops)*>(context))(token);
    };
    detail::check(fuseline_generate_from(handle_.get(), inputs.data(), inputs.size(), prompt.data(),
                                         prompt.size(), max_new_tokens, &sampling, config, call,
                                         &stops));
    if (thrown) std::rethrow_exception(thrown);
  }

  // Returns at once. The request shares the session's steps with any others.
  [[nodiscard]] Reply submit(const Request& request) { return {handle_.get(), request}; }

  fuseline_occupancy occupancy() {
    fuseline_occupancy found{};
    detail::check(fuseline_get_occupancy(handle_.get(), &found));
    return found;
  }

  void set_max_waiting(int64_t count) {
    detail::check(fuseline_set_max_waiting(handle_.get(), count));
  }

 private:
  Program program_;
  std::unique_ptr<fuseline_session, void (*)(fuseline_session*)> handle_{nullptr,
                                                                         fuseline_session_free};
};

}  // namespace fuseline::inline v1
