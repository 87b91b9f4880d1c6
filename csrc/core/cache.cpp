// An entry on disk is a checksum, the whole key, then the value. Its name is only a hash of the
// key, so two keys that collide evict each other and are never confused.
#include "core/cache.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <optional>
#include <unordered_map>

#include "core/crc32c.h"
#include "core/error.h"
#include "core/fork.h"
#include "core/system.h"

namespace fuseline {
namespace {

// Trimming reads the whole directory, so each time it makes room for this much.
constexpr int64_t kRoomBytes = 16 << 20;

// Weights are kept apart, or one model's would push out every kernel.
struct Shelf {
  const char* folder;
  int64_t max_bytes;
  std::atomic<int64_t> room = 0;
};
Shelf code_shelf{"/", int64_t{512} << 20}, weight_shelf{"/weights/", int64_t{32} << 30};

class MemoryCache {
 public:
  std::optional<std::string> find(const std::string& key) {
    const auto lock = lock_process();
    const auto entry = entries_.find(key);
    return entry == entries_.end() ? std::nullopt : std::optional(entry->second);
  }

  void store(const std::string& key, const std::string& value) {
    const auto lock = lock_process();
    if (bytes_ > kMaxBytes) {
      entries_.clear();
      bytes_ = 0;
    }
    if (entries_.emplace(key, value).second) bytes_ += key.size() + value.size();
  }

 private:
  static constexpr size_t kMaxBytes = size_t{64} << 20;

  std::unordered_map<std::string, std::string> entries_;
  size_t bytes_ = 0;
};

// Never destroyed: other threads may be loading programs while the process exits.
MemoryCache& memory_cache = *new MemoryCache;

// Empty if there is nowhere to keep entries.
std::string path_of(const Shelf& shelf, const std::string& key) {
  const auto under = [](const char* variable, const char* folder) {
    const std::string root = environment(variable);
    return root.empty() ? root : concat(root, folder);
  };
  std::string directory = under("FUSELINE_CACHE_DIR", "");
  if (directory.empty()) directory = under("XDG_CACHE_HOME", "/fuseline");
  if (directory.empty()) directory = under("HOME", "/.cache/fuseline");
  if (directory.empty()) return "";
  return concat(directory, shelf.folder, std::hex, std::hash<std::string>()(key), ".kernel");
}

std::string checksum(std::string_view body) {
  const uint32_t crc = crc32c(body);
  return {reinterpret_cast<const char*>(&crc), sizeof(crc)};
}

std::optional<std::string> read_entry(const Shelf& shelf, const std::string& key) {
  const File file(path_of(shelf, key), O_RDONLY | O_NOFOLLOW | O_NONBLOCK);
  struct stat status{};
  if (!file || fstat(file.descriptor(), &status) != 0) return std::nullopt;
  if (!S_ISREG(status.st_mode) || status.st_size > shelf.max_bytes) return std::nullopt;
  // An entry is code that will run, so one that another user could have written is not trusted.
  const bool ours = status.st_uid == geteuid() || status.st_uid == 0;
  if (!ours || (status.st_mode & (S_IWGRP | S_IWOTH)) != 0) return std::nullopt;
  const std::string entry = file.read();
  if (entry.size() < sizeof(uint32_t)) return std::nullopt;
  const std::string_view body = std::string_view(entry).substr(sizeof(uint32_t));
  if (!body.starts_with(key) || !entry.starts_with(checksum(body))) return std::nullopt;
  futimens(file.descriptor(), nullptr);  // Marks it as used.
  return std::string(body.substr(key.size()));
}

// Removes the oldest entries, counting those that a killed process left half written.
void trim(const std::filesystem::path& directory, int64_t max_bytes) {
  struct Entry {
    time_t used;
    int64_t bytes;
    std::string path;
  };
  std::vector<Entry> entries;
  std::error_code error;
  for (std::filesystem::directory_iterator at(directory, error), end; at != end;
       at.increment(error)) {
    const std::filesystem::path& path = at->path();
    const bool is_entry = path.extension() == ".kernel" || path.stem().extension() == ".kernel";
    if (struct stat status{}; is_entry && lstat(path.c_str(), &status) == 0) {
      entries.push_back({status.st_mtime, status.st_size, path});
    }
  }
  std::ranges::sort(entries, std::greater(), &Entry::used);
  int64_t total = 0;
  for (const Entry& entry : entries) {
    total += entry.bytes;
    if (total > max_bytes - kRoomBytes) unlink(entry.path.c_str());
  }
}

void write_entry(Shelf& shelf, const std::string& key, std::string_view value) {
  const std::string path = path_of(shelf, key), body = concat(key, value);
  if (path.empty()) return;
  for (size_t end = path.find('/', 1); end != std::string::npos; end = path.find('/', end + 1)) {
    mkdir(path.substr(0, end).c_str(), 0700);
  }
  std::string temporary = path + ".XXXXXX";
  const File file(mkostemp(temporary.data(), O_CLOEXEC));
  if (!file) return;
  if (!file.write(checksum(body) + body) || rename(temporary.c_str(), path.c_str()) != 0) {
    unlink(temporary.c_str());
  }
  shelf.room -= std::ssize(body);
  if (shelf.room >= 0) return;
  shelf.room = kRoomBytes;
  trim(std::filesystem::path(path).parent_path(), shelf.max_bytes);
}

}  // namespace

std::optional<std::string> find_in_cache(std::string_view key, bool is_weights) {
  return read_entry(is_weights ? weight_shelf : code_shelf, concat(key.size(), "=", key));
}

void store_in_cache(std::string_view key, std::string_view value, bool is_weights) {
  write_entry(is_weights ? weight_shelf : code_shelf, concat(key.size(), "=", key), value);
}

std::string cached(std::initializer_list<std::string_view> key,
                   const std::function<std::string()>& build) {
  std::string whole = concat(key.size(), ":");
  for (const std::string_view part : key) whole += concat(part.size(), ":", part);
  if (auto value = memory_cache.find(whole)) return std::move(*value);

  std::optional<std::string> value = read_entry(code_shelf, whole);
  if (!value) {
    value = build();
    write_entry(code_shelf, whole, *value);
  }
  memory_cache.store(whole, *value);
  return std::move(*value);
}

}  // namespace fuseline
