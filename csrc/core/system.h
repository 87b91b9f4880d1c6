// The little that the runtime needs from the operating system.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

namespace fuseline {

// Empty if the variable is not set.
std::string environment(const char* name);

// FUSELINE_THREADS, or else the processors that this process's affinity and cgroup allow it.
int thread_count();

// Calls `work` for each index below `count`, on short-lived threads, and rethrows a failure.
void parallel_for(size_t count, const std::function<void(size_t)>& work);

// Fresh pages, huge where the system has them, which return to it when they are freed. `bytes` is
// not zero. Throws std::bad_alloc.
std::shared_ptr<std::byte> allocate_pages(size_t bytes);

// An open file. A failure to open it is a state to test, with the reason in errno.
class File {
 public:
  explicit File(int descriptor) : descriptor_(descriptor) {}
  File(const std::string& path, int flags);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  explicit operator bool() const { return descriptor_ >= 0; }
  int descriptor() const { return descriptor_; }

  // All that is left. Empty on failure.
  std::string read() const;
  [[nodiscard]] bool write(std::string_view bytes) const;

 private:
  int descriptor_;
};

}  // namespace fuseline
