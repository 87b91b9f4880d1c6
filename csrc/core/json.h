#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace fuseline {

// A parsed JSON value. Asking for the wrong type, or for a key that is absent, throws.
class Json {
 public:
  static Json parse(std::string_view text);

  bool is_null() const { return kind_ == Kind::Null; }
  bool is_integer() const { return kind_ == Kind::Integer; }
  bool is_number() const { return is_integer() || kind_ == Kind::Real; }

  bool boolean() const;
  int64_t integer() const;
  double number() const;
  const std::string& string() const;
  std::span<const Json> items() const;
  std::span<const Json> members() const;
  const std::string& key() const { return key_; }
  // The part of the parsed text that this came from.
  std::string_view text() const { return text_; }

  const Json& operator[](std::string_view key) const;
  // Null if the key is absent or its value is null.
  const Json* find(std::string_view key) const;

 private:
  // A Real is a number that is not an int64. Its value is read from its text when it is asked for.
  enum class Kind : uint8_t { Null, Boolean, Integer, Real, String, Array, Object };
  class Parser;

  void expect(Kind kind, const char* name) const;

  Kind kind_ = Kind::Null;
  int64_t integer_ = 0;
  std::string_view text_;
  std::string key_;  // Of a member of an object.
  // A long one, such as a tokenizer, is unescaped only when it is asked for.
  mutable std::string string_;
  std::vector<Json> items_;
};

}  // namespace fuseline
