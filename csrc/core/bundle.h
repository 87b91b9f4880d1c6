#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace fuseline {

// Read-only bytes, and whatever keeps them alive: their own pages, or the buffer that lends them.
struct Blob {
  std::shared_ptr<const std::byte> data;
  size_t size = 0;
  bool mapped = false;  // In whole pages from mmap, which Metal can use where they lie.

  std::string_view view() const { return {reinterpret_cast<const char*>(data.get()), size}; }
};

// A flat program as it comes from the compiler or from a file.
struct Bundle {
  std::string header;
  std::vector<Blob> blobs;
  uint32_t version = 0;  // Of the format.
};

// Reads a .fuse file and checks all its checksums. The result does not depend on the file.
Bundle read_bundle(const std::string& path);
// Checks as much, and keeps no blob in memory.
std::string read_header(const std::string& path);

// A bundle from the bytes of a file, at any alignment. The blobs point into them.
Bundle unpack_bundle(const Blob& file);

}  // namespace fuseline
