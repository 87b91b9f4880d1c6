#include "core/json.h"

#include <algorithm>
#include <charconv>

#include "core/error.h"

namespace fuseline {

class Json::Parser {
 public:
  explicit Parser(std::string_view text) : text_(text) {}

  Json document() {
    Json json = value(0);
    skip_space();
    if (at_ != text_.size()) reject("text after the end");
    return json;
  }

  static std::string unquoted(std::string_view text) { return Parser(text.substr(1)).string(); }

  static constexpr size_t kLongString = 1 << 12;

 private:
  // Keeps the recursion within any thread's stack.
  static constexpr int kMaxDepth = 128;
  // Bounds the memory that a header can ask for.
  static constexpr size_t kMaxValues = size_t{1} << 23;

  [[noreturn]] void reject(const char* reason) const {
    fail("invalid JSON at byte ", at_, ": ", reason);
  }

  void skip_space() {
    const auto is_space = [](char c) { return c == ' ' || c == '\t' || c == '\r' || c == '\n'; };
    while (at_ < text_.size() && is_space(text_[at_])) ++at_;
  }

  char next() {
    if (at_ == text_.size()) reject("it ends early");
    return text_[at_++];
  }

  bool accept(std::string_view token) {
    skip_space();
    if (!text_.substr(at_).starts_with(token)) return false;
    at_ += token.size();
    return true;
  }

  Json value(int depth) {
    if (depth > kMaxDepth) reject("nested too deeply");
    if (++values_ > kMaxValues) reject("too many values");
    skip_space();
    const size_t start = at_;
    Json json;
    if (accept("\"")) {
      json.kind_ = Kind::String;
      if (const size_t end = closing_quote(); end - at_ > kLongString) {
        at_ = end + 1;
      } else {
        json.string_ = string();
      }
    } else if (accept("{")) {
      json.kind_ = Kind::Object;
      json.items_ = sequence("}", [&] { return member(depth + 1); });
    } else if (accept("[")) {
      json.kind_ = Kind::Array;
      json.items_ = sequence("]", [&] { return value(depth + 1); });
    } else if (const bool truth = accept("true"); truth || accept("false")) {
      json.kind_ = Kind::Boolean;
      json.integer_ = truth;
    } else if (!accept("null")) {
      json = number();
    }
    json.text_ = text_.substr(start, at_ - start);
    return json;
  }

  template <class Read>
  std::vector<Json> sequence(std::string_view close, const Read& read) {
    std::vector<Json> items;
    while (!accept(close)) {
      if (!items.empty() && !accept(",")) reject("expected a comma");
      items.push_back(read());
    }
    return items;
  }

  Json member(int depth) {
    if (!accept("\"")) reject("expected a key");
    std::string key = string();
    if (!accept(":")) reject("expected a colon");
    Json json = value(depth);
    json.key_ = std::move(key);
    return json;
  }

  Json number() {
    const size_t end = std::min(text_.find_first_not_of("+-.0123456789eE", at_), text_.size());
    Json json;
    const auto [stop, error] =
        std::from_chars(text_.data() + at_, text_.data() + end, json.integer_);
    if (error == std::errc::invalid_argument) reject("expected a value");
    json.kind_ = error == std::errc() && stop == text_.data() + end ? Kind::Integer : Kind::Real;
    at_ = end;
    return json;
  }

  // Both read from just after the opening quote.
  size_t closing_quote() const {
    for (size_t end = text_.find('"', at_); end != text_.npos; end = text_.find('"', end + 1)) {
      if ((end - text_.find_last_not_of('\\', end - 1)) % 2 == 1) return end;
    }
    return at_;
  }

  std::string string() {
    constexpr std::string_view kEscapes = "\"\\/bfnrt", kMeanings = "\"\\/\b\f\n\r\t";
    std::string result;
    for (char c = next(); c != '"'; c = next()) {
      if (c != '\\') {
        result += c;
        continue;
      }
      c = next();
      if (c == 'u') {
        append_utf8(result, code_point());
      } else if (const size_t escape = kEscapes.find(c); escape != std::string_view::npos) {
        result += kMeanings[escape];
      } else {
        reject("unknown escape");
      }
    }
    return result;
  }

  uint32_t code_unit() {
    const char digits[] = {next(), next(), next(), next()};
    uint32_t unit = 0;
    if (std::from_chars(digits, digits + 4, unit, 16).ptr != digits + 4) reject("bad \\u escape");
    return unit;
  }

  uint32_t code_point() {
    constexpr uint32_t kReplacement = 0xFFFD;
    const uint32_t high = code_unit();
    if (high < 0xD800 || high > 0xDFFF) return high;
    if (high > 0xDBFF || !text_.substr(at_).starts_with("\\u")) return kReplacement;
    at_ += 2;
    const uint32_t low = code_unit();
    if (low < 0xDC00 || low > 0xDFFF) return kReplacement;
    return 0x10000 + ((high - 0xD800) << 10) + (low - 0xDC00);
  }

  static void append_utf8(std::string& text, uint32_t point) {
    constexpr uint32_t kLeads[] = {0x00, 0xC0, 0xE0, 0xF0};
    int tail = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
    text += static_cast<char>(kLeads[tail] | (point >> (6 * tail)));
    while (tail-- > 0) text += static_cast<char>(0x80 | ((point >> (6 * tail)) & 0x3F));
  }

  std::string_view text_;
  size_t at_ = 0, values_ = 0;
};

Json Json::parse(std::string_view text) { return Parser(text).document(); }

void Json::expect(Kind kind, const char* name) const {
  if (kind_ != kind) fail(key_.empty() ? "a value" : concat("'", key_, "'"), " is not ", name);
}

bool Json::boolean() const {
  expect(Kind::Boolean, "true or false");
  return integer_ != 0;
}

int64_t Json::integer() const {
  expect(Kind::Integer, "a 64-bit integer");
  return integer_;
}

double Json::number() const {
  if (!is_integer()) expect(Kind::Real, "a number");
  std::istringstream stream{std::string(text_)};
  stream.imbue(std::locale::classic());
  double value = 0;
  stream >> value;
  return value;
}

const std::string& Json::string() const {
  expect(Kind::String, "a string");
  if (string_.empty() && text_.size() > Parser::kLongString) string_ = Parser::unquoted(text_);
  return string_;
}

std::span<const Json> Json::items() const {
  expect(Kind::Array, "a list");
  return items_;
}

std::span<const Json> Json::members() const {
  expect(Kind::Object, "an object");
  return items_;
}

const Json* Json::find(std::string_view key) const {
  expect(Kind::Object, "an object");
  for (const Json& member : items_) {
    if (member.key_ == key) return member.kind_ == Kind::Null ? nullptr : &member;
  }
  return nullptr;
}

const Json& Json::operator[](std::string_view key) const {
  const Json* member = find(key);
  if (!member) fail("'", key, "' is missing");
  return *member;
}

}  // namespace fuseline
