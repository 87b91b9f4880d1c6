#include "core/system.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <future>
#include <thread>
#include <vector>

#include "core/error.h"

namespace fuseline {
namespace {

constexpr int kMaxThreads = 1024;

int processors_in_affinity() {
#ifdef __linux__
  cpu_set_t set;
  if (sched_getaffinity(0, sizeof(set), &set) == 0) return CPU_COUNT(&set);
#endif
  return std::max<int>(1, std::thread::hardware_concurrency());
}

int64_t processors_in_quota() {
  const auto read = [](const char* name) {
    return File(concat("/sys/fs/cgroup/", name), O_RDONLY).read();
  };
  // Version 2 has both numbers in one file. With no limit, the quota is "max" or -1.
  std::istringstream text(read("cpu.max") + read("cpu/cpu.cfs_quota_us") +
                          read("cpu/cpu.cfs_period_us"));
  int64_t quota = 0, period = 0;
  text >> quota >> period;
  return quota > 0 && period > 0 ? (quota + period - 1) / period : kMaxThreads;
}

}  // namespace

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

int thread_count() {
  const std::string text = environment("FUSELINE_THREADS");
  if (text.empty()) return std::min<int64_t>(processors_in_affinity(), processors_in_quota());
  int count = 0;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, count).ptr != end || count < 1 || count > kMaxThreads) {
    fail("FUSELINE_THREADS is '", text, "'. Set it to a number from 1 to ", kMaxThreads, ".");
  }
  return count;
}

void parallel_for(size_t count, const std::function<void(size_t)>& work) {
  std::atomic<size_t> next = 0;
  const auto drain = [&] {
    for (size_t index = next++; index < count; index = next++) work(index);
  };
  const size_t threads = std::min<size_t>(count, thread_count());
  // These join when they are destroyed, so nothing outlives this frame if `work` throws.
  std::vector<std::future<void>> helpers;
  for (size_t i = 1; i < threads; ++i) helpers.push_back(std::async(std::launch::async, drain));
  drain();
  for (auto& helper : helpers) helper.get();
}

std::shared_ptr<std::byte> allocate_pages(size_t bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  madvise(data, bytes, MADV_HUGEPAGE);  // Even for a few: neighbours merge, and share huge pages.
#endif
  return {static_cast<std::byte*>(data), [bytes](std::byte* pages) { munmap(pages, bytes); }};
}

File::File(const std::string& path, int flags)
    : descriptor_(open(path.c_str(), flags | O_CLOEXEC, 0600)) {}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

std::string File::read() const {
  std::string bytes;
  char chunk[16384];
  while (const ssize_t count = ::read(descriptor_, chunk, sizeof(chunk))) {
    if (count < 0 && errno != EINTR) return "";
    if (count > 0) bytes.append(chunk, count);
  }
  return bytes;
}

bool File::write(std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = ::write(descriptor_, bytes.data(), bytes.size());
    if (count < 0 && errno != EINTR) return false;
    if (count > 0) bytes.remove_prefix(count);
  }
  return true;
}

}  // namespace fuseline
