#pragma once

#include <optional>
#include <string>
#include <vector>

namespace fuseline {

// What a header's key "text" says of the tokens.
class Vocabulary {
 public:
  // None if there is no such key. Throws BadFile if it is malformed.
  static std::optional<Vocabulary> read(std::string_view header);

  // The text of tokenizer.json.
  const std::string& tokenizer() const { return tokenizer_; }
  size_t size() const { return starts_.size() - 1; }
  std::string_view bytes_of(size_t token) const {
    return std::string_view(bytes_).substr(starts_[token], starts_[token + 1] - starts_[token]);
  }

 private:
  std::string tokenizer_, bytes_;
  std::vector<size_t> starts_{0};
};

}  // namespace fuseline
