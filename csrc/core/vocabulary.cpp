#include "core/vocabulary.h"

#include <array>

#include "core/error.h"
#include "core/json.h"

namespace fuseline {
namespace {

std::string from_base64(std::string_view text) {
  constexpr std::string_view kDigits =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::array<int8_t, 256> values{};
  values.fill(-1);
  for (int8_t value = 0; const unsigned char digit : kDigits) values[digit] = value++;
  std::string bytes;
  uint32_t bits = 0, count = 0;
  for (const unsigned char digit : text.substr(0, text.find_last_not_of('=') + 1)) {
    if (values[digit] < 0) fail("'token_bytes' is not base64");
    bits = bits << 6 | values[digit];
    count += 6;
    if (count < 8) continue;
    count -= 8;
    bytes += static_cast<char>(bits >> count);
  }
  return bytes;
}

}  // namespace

std::optional<Vocabulary> Vocabulary::read(std::string_view header) try {
  const Json json = Json::parse(header);
  const Json* text = json.find("text");
  if (!text) return std::nullopt;
  Vocabulary found;
  found.tokenizer_ = (*text)["tokenizer"].string();
  found.bytes_ = from_base64((*text)["token_bytes"].string());
  size_t left = found.bytes_.size();
  for (const Json& item : (*text)["token_lengths"].items()) {
    const auto length = static_cast<size_t>(item.integer());
    if (length > left) fail("'token_lengths' has more bytes than 'token_bytes'");
    left -= length;
    found.starts_.push_back(found.starts_.back() + length);
  }
  if (left > 0) fail("'token_lengths' has fewer bytes than 'token_bytes'");
  return found;
} catch (const Error& error) {
  fail<BadFile>("The program's tokenizer is malformed: ", error.what(), ".");
}

}  // namespace fuseline
