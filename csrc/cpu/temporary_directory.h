#pragma once

#include <string>
#include <string_view>

namespace fuseline::cpu {

// A private directory under TMPDIR, removed with all that it holds.
class TemporaryDirectory {
 public:
  TemporaryDirectory();
  TemporaryDirectory(const TemporaryDirectory&) = delete;
  TemporaryDirectory& operator=(const TemporaryDirectory&) = delete;
  ~TemporaryDirectory();

  std::string operator/(const char* name) const { return path_ + "/" + name; }

  // Returns the new file's path.
  std::string write(const char* name, std::string_view bytes) const;

 private:
  std::string path_;
};

}  // namespace fuseline::cpu
