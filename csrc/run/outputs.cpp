#include "run/outputs.h"

#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <memory>
#include <random>

namespace fs = std::filesystem;

namespace {

[[noreturn]] void cannot_write(const std::string& path, const std::string& reason) {
  throw std::runtime_error("Cannot write '" + path + "': " + reason + ".");
}

}  // namespace

Outputs::~Outputs() {
  std::error_code ignored;
  for (const Pending& file : pending_) fs::remove(file.temporary, ignored);
}

void Outputs::write(const std::string& path, std::string_view bytes) {
  std::error_code error;
  const fs::file_status old = fs::status(path, error);
  const bool replaces = !fs::exists(old) || fs::is_regular_file(old);  // Not a pipe or a device.
  fs::path written = path;
  if (replaces) {
    const fs::path target = fs::weakly_canonical(path, error);
    if (error) cannot_write(path, error.message());
    written = target.parent_path() / ("." + std::to_string(std::random_device()()) + ".partial");
    pending_.push_back({written, target});
  }
  const std::unique_ptr<FILE, int (*)(FILE*)> file(
      std::fopen(written.c_str(), replaces ? "wbx" : "wb"), std::fclose);
  if (file && fs::is_regular_file(old)) fs::permissions(written, old.permissions(), error);
  if (!file || std::fwrite(bytes.data(), bytes.size(), 1, file.get()) != 1 ||
      std::fflush(file.get()) != 0 || (replaces && fsync(fileno(file.get())) != 0)) {
    cannot_write(path, std::strerror(errno));
  }
}

void Outputs::commit() {
  for (const Pending& file : pending_) {
    std::error_code error;
    fs::rename(file.temporary, file.target, error);
    if (error) cannot_write(file.target, error.message());
  }
  pending_.clear();
}

void refuse_to_overwrite(const std::string& output, const std::vector<std::string>& inputs) {
  for (const std::string& input : inputs) {
    std::error_code absent;
    if (!fs::equivalent(output, input, absent)) continue;
    cannot_write(output, "it would overwrite the input '" + input + "'. Choose another --out");
  }
}
