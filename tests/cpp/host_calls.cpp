// What the public interface does, and what it refuses.
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <filesystem>
#include <thread>

#include "host.h"

using namespace host;

namespace {

void describes_its_methods() {
  const Program program = classifier();
  CHECK(program.device() == "cpu" && program.methods().size() == 1);
  const Method& forward = program.methods()[0];
  CHECK(forward.name == std::string("forward") && forward.input_count == 1 &&
        forward.output_count == 2);
  const Port &pixels = forward.inputs[0], &seen = forward.outputs[1];
  CHECK(pixels.name == std::string("pixels") && pixels.dtype == FUSELINE_FLOAT32 &&
        !pixels.written);
  CHECK(Ids(pixels.min_shape, pixels.min_shape + pixels.rank) == Ids{1, 3, 16, 16});
  CHECK(Ids(pixels.max_shape, pixels.max_shape + pixels.rank) == Ids{4, 3, 16, 16});
  CHECK(seen.dtype == FUSELINE_INT64 && seen.rank == 0 && seen.written);
  CHECK(program.output_shape({Batch(3).input}, 0) == Ids{3, 3});
  CHECK_FAILS(BAD_ARGUMENT, "must be from 1 to 4", program.output_shape({Batch(5).input}, 0));
  CHECK_FAILS(BAD_ARGUMENT, "no output 2", program.output_shape({Batch(1).input}, 2));
}

void sessions_have_their_own_state() {
  const Program program = classifier();
  Session first(program), second(program);
  for (const int64_t size : {4, 1, 3}) {
    Batch batch(size);
    batch.run(first);
    CHECK(batch.matches_eager());
  }
  Batch batch(2);
  CHECK((batch.run(first), batch.seen == 10));
  CHECK((batch.run(second), batch.seen == 2));
  first.reset();
  first.enqueue({batch.input}, batch.outputs);
  first.synchronize();
  CHECK(batch.seen == 2);
}

void state_is_copied_out_and_in() {
  const Program program = classifier();
  CHECK(program.states().size() == 1);
  const Port& port = program.states()[0];  // This file gives it no type.
  CHECK(port.name == std::string("seen") && port.dtype == FUSELINE_UINT8 && port.rank == 1);
  CHECK(port.min_shape[0] == 8 && port.max_shape[0] == 8);
  Session first(program), second(program);
  Batch batch(3);
  batch.run(first);
  int64_t seen = -1;
  const int64_t four[] = {4};
  const Tensor state = tensor(&seen, port.dtype, {port.max_shape, port.rank});
  CHECK((first.get_state({state}), seen == 3));
  seen = 40;
  second.set_state({state});
  CHECK_FAILS(BAD_ARGUMENT, "has 1 states, not 2", second.set_state({state, state}));
  CHECK_FAILS(BAD_ARGUMENT, "state 'seen': expected uint8[8], got uint8[4]",
              second.set_state({tensor(&seen, port.dtype, four)}));
  CHECK_FAILS(BAD_ARGUMENT, "but no data",
              second.get_state({tensor(nullptr, port.dtype, {port.max_shape, port.rank})}));
  CHECK((batch.run(second), batch.seen == 43));
}

void does_not_depend_on_its_file() {
  const auto copy =
      std::filesystem::temp_directory_path() / ("fuseline" + std::to_string(getpid()));
  std::ofstream(copy, std::ios::binary) << bytes("classifier.fuse");
  const Program program(copy.string(), "cpu");
  std::filesystem::resize_file(copy, 0);
  std::filesystem::remove(copy);
  Session session(program);
  Batch batch(4);
  CHECK((batch.run(session), batch.matches_eager()));
}

void runs_methods_and_leaves_a_loop() {
  const Program program(path("version2/methods.fuse"), "cpu");
  CHECK_FAILS(BAD_ARGUMENT, "It has 'listen', 'answer'", program.method("speak"));
  Session session(program);
  const std::array<float, 12> sound{1, 2, 3, 4};
  std::array<float, 4> heard{}, said{};
  const int64_t three_by_four[] = {3, 4}, row[] = {1, 4};
  session.run({tensor(sound.data(), three_by_four)}, {tensor(heard.data(), row)}, nullptr,
              program.method("listen"));
  const auto answer = [&](int64_t turns) {
    session.run({tensor(&turns, {})}, {tensor(said.data(), row)}, nullptr,
                program.method("answer"));
  };
  answer(2);
  CHECK(heard[0] != 0 && std::abs(said[0] - 2 * std::sin(heard[0])) < 1e-6);

  std::atomic<bool> stopped = false;
  std::thread impatient([&] {
    for (; !stopped; std::this_thread::yield()) session.interrupt();
  });
  CHECK_FAILS(INTERRUPTED, "interrupted", answer(INT64_MAX));
  stopped = true;
  impatient.join();
}

void is_interrupted() {
  static Session* running = nullptr;
  std::function<void()> hook = [] {};
  Fallbacks table = demo_operators();
  auto& scale = table["demo.scale.default"];
  scale = [&hook, scale](const FallbackCall& call) { hook(), scale(call); };
  Session session(Program(path("fallbacks.fuse"), "cpu", table));
  running = &session;
  hook = [] { std::thread([] { running->interrupt(); }).join(); };
  CHECK_FAILS(INTERRUPTED, "interrupted", look_up(session, {}));
  std::signal(SIGUSR1, [](int) { running->interrupt(); });
  hook = [] { std::raise(SIGUSR1); };
  CHECK_FAILS(INTERRUPTED, "interrupted", look_up(session, {}));
  hook = [] {};
  session.interrupt();  // No call is in progress.
  CHECK(look_up(session, {7, 0, 2, 1}) == std::array<float, 4>{31, 61, 1, 211});

  Session model(Program(path("sentence.fuse")));
  CHECK_FAILS(INTERRUPTED, "interrupted",
              model.generate(Ids{1}, 9, [&](int64_t) { return model.interrupt(), true; }));
  CHECK(replies_of(model)({1, 2, 3}, 2, 99) == Ids{4, 5});
}

void takes_strided_outputs() {
  Session session(classifier());
  Batch dense(4), transposed(4);
  const int64_t strides[] = {4, 16};
  transposed.outputs[0].strides = strides;
  dense.run(session);
  transposed.run(session);
  for (int i = 0; i < 12; ++i) CHECK(dense.logits[i] == transposed.logits[i % 3 * 4 + i / 3]);
}

void refuses_bad_tensors() {
  Session session(classifier());
  const auto with = [&](const auto& change) {
    Batch batch(2);
    change(batch);
    batch.run(session);
  };
  static const int64_t expanded[] = {0, 4};
#define REFUSES(words, change) CHECK_FAILS(BAD_ARGUMENT, words, with([](Batch& b) { change; }))
  REFUSES("input 'pixels': expected float32[?, 3, 16, 16], got int8",
          b.input.dtype = FUSELINE_INT8);
  REFUSES("there is no dtype 99", b.input.dtype = 99);
  REFUSES("has 1000 axes", b.input.rank = 1000);
  REFUSES("has no shape", b.input.shape = nullptr);
  REFUSES("has the size -2", b.pixels_shape[0] = -2);
  REFUSES("expected float32[2, 3, 16, 16]", b.pixels_shape[2] = INT64_MAX);
  REFUSES("but no data", b.input.data = nullptr);
  REFUSES("cannot reach a GPU's memory", b.input.on_device = 1);
  REFUSES("must be 0 or 1", b.input.on_device = 2);
  REFUSES("multiples of 4 bytes",
          b.input = tensor(&b, FUSELINE_FLOAT32, b.pixels_shape, On::Device);
          b.input.data = static_cast<char*>(b.input.data) + 1);
  REFUSES("output 'output0': expected float32[2, 3]", b.logits_shape[0] = 4);
  REFUSES("shares memory with 'output0'", b.outputs[0].data = &b.pixels[64]);
  REFUSES("expanded along axis 0", b.outputs[0].strides = expanded);
  Batch batch(1);
  CHECK_FAILS(BAD_ARGUMENT, "takes 1 tensors, and got 0", session.run({}, batch.outputs));
  CHECK_FAILS(BAD_ARGUMENT, "has 2 outputs, not 0", session.run({batch.input}, {}));
  CHECK_FAILS(BAD_ARGUMENT, "no method 1", session.run({batch.input}, batch.outputs, nullptr, 1));
  CHECK_FAILS(BAD_ARGUMENT, "not a language model", session.generate(Ids{1}, 1, nullptr));
  CHECK((batch.run(session), batch.seen == 1));  // None of them ran.
}

void loads_from_memory_at_any_alignment() {
  const std::string shifted = " " + bytes("classifier.fuse");
  Session session(Program(std::as_bytes(std::span(shifted)).subspan(1), "cpu"));
  Batch batch(4);
  batch.run(session);
  CHECK(batch.matches_eager());
}

void refuses_bad_files() {
  const std::string whole = bytes("classifier.fuse");
  const auto load = [](std::string_view file) {
    return Program(std::as_bytes(std::span(file)), "cpu");
  };
  const auto flipped = [&](size_t at) {
    std::string file = whole;
    file[at] ^= 4;
    return file;
  };
  CHECK_FAILS(BAD_FILE, "No such file", Program(path("absent.fuse")));
  CHECK_FAILS(BAD_FILE, "not a Fuseline program", Program(path("pixels.npy")));
  CHECK_FAILS(BAD_FILE, "too short", load(""));
  CHECK_FAILS(BAD_FILE, "truncated", load(whole.substr(0, whole.size() - 1)));
  CHECK_FAILS(BAD_FILE, "format is version 5", load(flipped(8)));
  CHECK_FAILS(BAD_FILE, "header is damaged", load(flipped(100)));
  CHECK_FAILS(BAD_FILE, "checksum differs", load(flipped(whole.size() - 1)));
  CHECK_FAILS(BAD_ARGUMENT, "no target 'cuda:x'", Program(path("classifier.fuse"), "cuda:x"));
  CHECK_FAILS(UNAVAILABLE, "cuda:99 is not available", Program(path("classifier.fuse"), "cuda:99"));
}

void calls_the_hosts_fallbacks() {
  const auto load = [](Fallbacks table) {
    return Program(path("fallbacks.fuse"), "auto", std::move(table));
  };
  CHECK_FAILS(UNAVAILABLE, "for demo.reverse.default, demo.scale.default.", load({}));
  CHECK_FAILS(UNAVAILABLE, "for demo.scale.default.", load({*demo_operators().begin()}));

  std::function<void()> hook = [] {};
  Fallbacks table = demo_operators();
  auto& scale = table["demo.scale.default"];
  scale = [&hook, scale](const FallbackCall& call) { hook(), scale(call); };
  Session session(load(table));
  CHECK_FAILS(FAILED, "out of range", look_up(session, {0, 1, 8, 3}));
  hook = [] { throw Error(FUSELINE_OUT_OF_MEMORY, "the host's own"); };
  CHECK_FAILS(OUT_OF_MEMORY, "the host's own", look_up(session, {}));
  hook = [&] { session.reset(); };
  CHECK_FAILS(BAD_ARGUMENT, "within one of its own calls", look_up(session, {}));
  hook = [] {};
  CHECK(look_up(session, {7, 0, 2, 1}) == std::array<float, 4>{31, 61, 1, 211});
}

void generates() {
  const Program program(path("sentence.fuse"));
  CHECK(program.methods().empty() && program.states().empty());
  Session session(program);
  CHECK_FAILS(BAD_ARGUMENT, "is a language model", session.get_state({}));
  const auto reply = replies_of(session);
  CHECK(reply({1, 2}, 40, 99) == Ids{3, 4, 5, 6, 7, 8, 9, 4, 2, 10, 0});
  CHECK(reply({1, 2, 3}, 2, 99) == Ids{4, 5});
  CHECK(reply({1}, 40, 3) == Ids{2, 3, 4});
  const auto hot = [&](int64_t seed) {
    return reply({1}, 20, 99, {.temperature = 50, .seed = seed});
  };
  CHECK(hot(1) == hot(1) && hot(1) != hot(2));
  CHECK(reply({1}, 2, 99, {.temperature = 50, .top_k = 1}) == Ids{2, 3});
  CHECK_FAILS(BAD_ARGUMENT, "token id 11", reply({11}, 1, 99));
  CHECK_FAILS(BAD_ARGUMENT, "max_length is 64", reply({1}, 64, 99));
  CHECK_FAILS(BAD_ARGUMENT, "is empty", reply({}, 1, 99));
  CHECK_FAILS(BAD_ARGUMENT, "is a language model", session.run({}, {}));
  CHECK_FAILS(BAD_ARGUMENT, "its own calls",
              session.generate(Ids{1}, 9, [&](int64_t) { return session.reset(), true; }));
  session.reset();
  CHECK(reply({1, 2}, 1, 99) == Ids{3});

  const auto with = [&](const char* config) {
    Ids tokens;
    session.generate(Ids{1}, 9, [&](int64_t id) { return tokens.push_back(id), true; }, {}, config);
    return tokens;
  };
  CHECK(with(R"({"eos_token_id": 4, "num_beams": 1})") == Ids{2, 3, 4});
  CHECK_FAILS(BAD_ARGUMENT, "invalid JSON", with("{"));
  CHECK_FAILS(BAD_ARGUMENT, "num_beams is 2, and max_beams is 1", with(R"({"num_beams": 2})"));
  CHECK_FAILS(BAD_ARGUMENT, "format version 1", with(R"({"repetition_penalty": 1.1})"));
}

}  // namespace

int main() {
  describes_its_methods();
  sessions_have_their_own_state();
  state_is_copied_out_and_in();
  does_not_depend_on_its_file();
  runs_methods_and_leaves_a_loop();
  is_interrupted();
  takes_strided_outputs();
  refuses_bad_tensors();
  loads_from_memory_at_any_alignment();
  refuses_bad_files();
  calls_the_hosts_fallbacks();
  generates();
  return check::failed;
}
