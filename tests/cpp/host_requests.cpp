// Many requests on one session, and a file's tokenizer.
#include <poll.h>

#include <future>
#include <thread>

#include "host.h"

using namespace host;

namespace {

// Two slots, 32 positions and 24 tokens.
constexpr char kModel[] = "version3/batch.fuse";

Ids ids_of(Reply& reply) {
  Ids ids;
  while (const auto token = reply.next()) ids.push_back(token->id);
  return ids;
}

// Holds the scheduler up until it is opened.
struct Gate : Constraint {
  void fill(std::span<uint32_t> mask) override {
    reached.set_value();
    opened.get_future().wait();
    mask[0] = ~0U;
  }
  std::promise<void> reached, opened;
};

struct Counting : Constraint {
  void fill(std::span<uint32_t> mask) override {
    if (next == 24) throw std::out_of_range("counted out");
    mask[0] = 1U << next;
  }
  void accept(int64_t token) override { next = token + 1; }
  int64_t next = 20;
};

void each_gets_what_it_gets_alone() {
  const Program program(path(kModel), "cpu");
  Session shared(program);
  std::vector<std::thread> clients;
  for (int64_t client = 0; client < 5; ++client) {
    clients.emplace_back([&, client] {
      Session own(program);
      for (int64_t seed = 0; seed < 12; ++seed) {
        const Ids prompt{client, seed, 3};
        const Sampling sampling{.temperature = static_cast<float>(seed % 3), .seed = seed};
        const Ids expected = replies_of(own)(prompt, 9 + seed, 99, sampling);
        if (seed % 4 == 0) {
          CHECK(replies_of(shared)(prompt, 9 + seed, 99, sampling) == expected);
          shared.reset();
        }
        Reply left = shared.submit({prompt, 20, sampling});
        Reply reply = shared.submit({prompt, 9 + seed, sampling});
        CHECK(left.next()->id == expected[0]);
        left.cancel();
        CHECK(ids_of(reply) == expected);
        CHECK(reply.progress().finish == FUSELINE_FINISH_LENGTH);
      }
    });
  }
  for (std::thread& client : clients) client.join();
  CHECK(shared.occupancy().running == 0);
}

void bounds_its_queue() {
  Session session(Program(path(kModel), "cpu"));
  session.set_max_waiting(1);
  const Ids prompt{1, 2};
  const auto gate = std::make_shared<Gate>();
  Reply first = session.submit({.prompt = prompt, .max_new_tokens = 1, .constraint = gate});
  gate->reached.get_future().wait();
  Reply second = session.submit({prompt, 4}), third = session.submit({prompt, 4});
  const auto [slots, running, waiting] = session.occupancy();
  CHECK(slots == 2 && running == 2 && waiting == 1);
  CHECK_FAILS(QUEUE_FULL, "max_waiting is 1", session.submit({prompt, 4}));
  CHECK_FAILS(BAD_ARGUMENT, "max_length is 32", session.submit({prompt, 31}));
  second.cancel();
  CHECK(session.occupancy().waiting == 0);
  CHECK(!second.next() && second.progress().finish == FUSELINE_FINISH_CANCELLED);
  pollfd ready{third.descriptor(), POLLIN, 0};
  CHECK(poll(&ready, 1, 0) == 0 && !third.try_next());
  gate->opened.set_value();
  CHECK(poll(&ready, 1, -1) == 1 && third.try_next() && ids_of(third).size() == 3);
  CHECK(third.progress().prompt_tokens == 2 && third.progress().cached_tokens == 1);
  CHECK_FAILS(BAD_ARGUMENT, "not a language model", Session(classifier()).submit({prompt}));
}

// The session is gone before the reply is read.
void takes_controls() {
  const Ids prompt{1, 2};
  const auto submit = [&](Request request) {
    request.prompt = prompt;
    request.max_new_tokens = 9;
    return Session(Program(path(kModel), "cpu")).submit(request);
  };
  Reply counted = submit({.constraint = std::make_shared<Counting>()});
  for (int64_t id = 20; id < 24; ++id) CHECK(counted.next()->id == id);
  try {
    counted.next();
    CHECK(false);
  } catch (const std::out_of_range&) {
    CHECK(counted.progress().finish == FUSELINE_FINISH_FAILED);
  }

  const Token plain = *submit({.logprobs = 20}).next();
  CHECK(plain.top_count == 20 && plain.top_ids[0] == plain.id);
  CHECK(plain.top_logprobs[0] == plain.logprob && plain.logprob < 0);
  const std::string last = std::to_string(plain.top_ids[19]);
  const std::string config =
      R"({"logit_bias": {")" + last + R"(": 100}, "eos_token_id": )" + last + "}";
  Reply biased = submit({.config = config.c_str(), .logprobs = 0});
  const Token only = *biased.next();
  CHECK(only.id == plain.top_ids[19] && only.logprob == plain.top_logprobs[19]);
  CHECK(only.top_count == 0 && !biased.next() && biased.progress().finish == FUSELINE_FINISH_STOP);
}

uint32_t crc32c(std::string_view data) {
  uint32_t crc = ~0U;
  for (const unsigned char byte : data) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1 ? 0x82F63B78 : 0);
  }
  return ~crc;
}

// sentence.fuse, which has 11 tokens, with this under the key "text".
std::string with_text(const std::string& text) {
  std::string file = bytes("sentence.fuse");
  uint64_t length = 0, offset = 0;
  std::memcpy(&length, &file[16], 8);
  std::memcpy(&offset, &file[24], 8);
  const std::string header = R"({"text": )" + text + "," + file.substr(41, length - 1);
  const std::string blobs = file.substr(offset);
  const uint32_t crc = crc32c(header);
  length = header.size();
  offset = (40 + length + 16383) / 16384 * 16384;
  file = file.substr(0, 40) + header;
  std::memcpy(&file[12], &crc, 4);
  std::memcpy(&file[16], &length, 8);
  std::memcpy(&file[24], &offset, 8);
  file.resize(offset);
  return file + blobs;
}

void gives_its_tokenizer() {
  std::string escaped, expected;
  for (int n = 0; n < 999; ++n) {
    escaped += R"(\"\u0120a\\\": \n\\)";
    expected +=
        "\"\xC4\xA0"
        "a\\\": \n\\";
  }
  const auto file = [&](const char* base64, const char* lengths) {
    return with_text(R"({"tokenizer": ")" + escaped + R"(", "token_bytes": ")" + base64 +
                     R"(", "token_lengths": )" + lengths + R"(, "chat_template": null})");
  };
  const auto load = [](const std::string& all) {
    return Program(std::as_bytes(std::span(all)), "cpu");
  };
  const std::string good = file("IGhpAOKY/w==", "[3, 0, 1, 3]");
  const Program program = load(good);
  CHECK(program.tokenizer() == expected);
  CHECK(program.token_bytes(0) == " hi" && program.token_bytes(1).empty());
  CHECK(program.token_bytes(2) == std::string(1, '\0') && program.token_bytes(3) == "\xE2\x98\xFF");
  CHECK(program.token_bytes(10).empty());
  for (const int64_t id : {-1, 11})
    CHECK_FAILS(BAD_ARGUMENT, "no such token", program.token_bytes(id));
  CHECK_FAILS(BAD_FILE, "not base64", load(file("IG*p", "[3]")));
  CHECK_FAILS(BAD_FILE, "more bytes", load(file("IGhp", "[4, -1]")));
  CHECK_FAILS(BAD_FILE, "fewer bytes", load(file("IGhp", "[2]")));
  const Program bare(path("sentence.fuse"), "cpu");
  CHECK(!bare.tokenizer());
  CHECK_FAILS(BAD_ARGUMENT, "no tokenizer", bare.token_bytes(0));
}

}  // namespace

int main() {
  each_gets_what_it_gets_alone();
  bounds_its_queue();
  takes_controls();
  gives_its_tokenizer();
  return check::failed;
}
