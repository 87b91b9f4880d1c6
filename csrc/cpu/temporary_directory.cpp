#include "cpu/temporary_directory.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>

#include "core/error.h"
#include "core/system.h"

namespace fuseline::cpu {
namespace {

[[noreturn]] void cannot_write(const std::string& path) {
  const char* reason = std::strerror(errno);
  fail("Cannot write ", path, ": ", reason, ".\nSet TMPDIR to a directory that can be written.");
}

}  // namespace

TemporaryDirectory::TemporaryDirectory() {
  const std::string root = environment("TMPDIR");
  path_ = (root.empty() ? "/tmp" : root) + "/fuseline-XXXXXX";
  if (!mkdtemp(path_.data())) cannot_write(path_);
}

TemporaryDirectory::~TemporaryDirectory() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::string TemporaryDirectory::write(const char* name, std::string_view bytes) const {
  std::string path = *this / name;
  const File file(path, O_WRONLY | O_CREAT | O_EXCL);
  if (!file || !file.write(bytes)) cannot_write(path);
  return path;
}

}  // namespace fuseline::cpu
