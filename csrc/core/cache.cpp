// An entry on disk is a checksum, the whole key, then the value. Its name is only a hash of the
// key, so two keys that collide evict each other and are never confused.
#include "core/cache.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <mutex>
#include <optional>
#include <unordered_map>

#include "core/crc32c.h"
#include "core/error.h"
#include "core/system.h"

namespace fuseline {
namespace {

class MemoryCache {
 public:
  std::optional<std::string> find(const std::string& key) {
    const std::lock_guard lock(mutex_);
    const auto entry = entries_.find(key);
    return entry == entries_.end() ? std::nullopt : std::optional(entry->second);
  }

  void store(const std::string& key, const std::string& value) {
    const std::lock_guard lock(mutex_);
    if (bytes_ > kMaxBytes) {
      entries_.clear();
      bytes_ = 0;
    }
    if (entries_.emplace(key, value).second) bytes_ += key.size() + value.size();
  }

 private:
  static constexpr size_t kMaxBytes = size_t{64} << 20;

  std::mutex mutex_;
  std::unordered_map<std::string, std::string> entries_;
  size_t bytes_ = 0;
};

// Empty if there is nowhere to keep entries.
std::string path_of(const std::string& key) {
  const auto under = [](const char* variable, const char* folder) {
    const std::string root = environment(variable);
    return root.empty() ? root : concat(root, folder);
  };
  std::string directory = under("FUSELINE_CACHE_DIR", "");
  if (directory.empty()) directory = under("XDG_CACHE_HOME", "/fuseline");
  if (directory.empty()) directory = under("HOME", "/.cache/fuseline");
  if (directory.empty()) return "";
  return concat(directory, "/", std::hex, std::hash<std::string>()(key), ".kernel");
}

std::string checksum(std::string_view body) {
  const uint32_t crc = crc32c(body);
  return {reinterpret_cast<const char*>(&crc), sizeof(crc)};
}

std::optional<std::string> read_entry(const std::string& path, const std::string& key) {
  const File file(path, O_RDONLY);
  struct stat status{};
  // An entry is code that will run, so another user's is not trusted.
  if (!file || fstat(file.descriptor(), &status) != 0) return std::nullopt;
  if (status.st_uid != geteuid() && status.st_uid != 0) return std::nullopt;
  const std::string entry = file.read();
  if (entry.size() < sizeof(uint32_t)) return std::nullopt;
  const std::string_view body = std::string_view(entry).substr(sizeof(uint32_t));
  if (!body.starts_with(key) || !entry.starts_with(checksum(body))) return std::nullopt;
  return std::string(body.substr(key.size()));
}

void write_entry(const std::string& path, const std::string& body) {
  for (size_t end = path.find('/', 1); end != std::string::npos; end = path.find('/', end + 1)) {
    mkdir(path.substr(0, end).c_str(), 0700);
  }
  std::string temporary = path + ".XXXXXX";
  const File file(mkostemp(temporary.data(), O_CLOEXEC));
  if (!file) return;
  if (!file.write(checksum(body) + body) || rename(temporary.c_str(), path.c_str()) != 0) {
    unlink(temporary.c_str());
  }
}

}  // namespace

std::string cached(std::initializer_list<std::string_view> key,
                   const std::function<std::string()>& build) {
  static MemoryCache memory;
  std::string whole = concat(key.size(), ":");
  for (const std::string_view part : key) whole += concat(part.size(), ":", part);
  if (auto value = memory.find(whole)) return std::move(*value);

  const std::string path = path_of(whole);
  std::optional<std::string> value = read_entry(path, whole);
  if (!value) {
    value = build();
    if (!path.empty()) write_entry(path, whole + *value);
  }
  memory.store(whole, *value);
  return std::move(*value);
}

}  // namespace fuseline
