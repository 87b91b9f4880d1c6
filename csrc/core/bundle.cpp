#include "core/bundle.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "core/crc32c.h"
#include "core/error.h"
#include "core/json.h"
#include "core/system.h"

namespace fuseline {
namespace {

constexpr uint32_t kNewestVersion = 3;
constexpr size_t kSectionAlignment = 16 << 10, kBlobAlignment = 256, kChunkBytes = 4 << 20;
constexpr size_t kMaxHeaderBytes = 64 << 20;

struct Preamble {
  char magic[8];
  uint32_t version;
  uint32_t header_crc;
  uint64_t header_bytes;
  uint64_t section_offset;
  uint64_t section_bytes;
};
static_assert(sizeof(Preamble) == 40 && std::endian::native == std::endian::little);

// A file's bytes in memory, which the blobs point into.
class MemoryReader {
 public:
  explicit MemoryReader(Blob file) : file_(std::move(file)) {}

  uint64_t size() const { return file_.size; }
  Blob reserve(uint64_t offset, size_t size) const {
    return {{file_.data, file_.data.get() + offset}, size, file_.mapped};
  }
  void fill(std::string_view /*part*/, uint64_t /*offset*/) const {}

 private:
  Blob file_;
};

// A file on disk. It is read rather than mapped, because a mapping shows what is written to the
// file later, and faults once it is truncated. Each blob has its own pages, and is freed alone.
class FileReader {
 public:
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  explicit FileReader(const std::string& path) : file_(path, O_RDONLY | O_NONBLOCK) {
    struct stat status{};
    if (!file_ || fstat(file_.descriptor(), &status) != 0) fail(std::strerror(errno));
    if (!S_ISREG(status.st_mode)) fail("it is not a file");
    size_ = status.st_size;
  }

  uint64_t size() const { return size_; }
  static Blob reserve(uint64_t /*offset*/, size_t size) {
    return size == 0 ? Blob{} : Blob{allocate_pages(size), size, true};
  }
  // `part` lies in a blob from `reserve`.
  void fill(std::string_view part, uint64_t offset) const {
    for (size_t done = 0; done < part.size();) {
      const ssize_t count = pread(file_.descriptor(), const_cast<char*>(part.data()) + done,
                                  part.size() - done, static_cast<off_t>(offset + done));
      if (count == 0) fail("it was truncated while it was being read");
      if (count < 0 && errno != EINTR) fail(std::strerror(errno));
      if (count > 0) done += count;
    }
  }

 private:
  File file_;
  uint64_t size_ = 0;
};

void check_range(uint64_t whole, uint64_t offset, uint64_t size, size_t alignment) {
  if (offset > whole || size > whole - offset) fail("it is truncated or damaged");
  if (offset % alignment != 0) fail("it is damaged: offset ", offset, " is not aligned");
}

template <class Reader>
Blob read_part(const Reader& file, uint64_t offset, size_t size) {
  Blob part = file.reserve(offset, size);
  file.fill(part.view(), offset);
  return part;
}

// The part of a blob that one checksum covers.
struct Chunk {
  size_t blob, start, size;
  uint64_t offset;  // In the file.
  int64_t crc;
};

// Without `keep`, the blobs are checked and left out.
template <class Reader>
Bundle unpack(const Reader& file, bool keep = true) {
  if (file.size() < sizeof(Preamble)) fail("it is too short to be a Fuseline program");
  Preamble preamble{};
  const Blob start = read_part(file, 0, sizeof(preamble));
  std::memcpy(&preamble, start.data.get(), sizeof(preamble));
  if (!start.view().starts_with("FUSELINE")) fail("it is not a Fuseline program");
  if (preamble.version < 1 || preamble.version > kNewestVersion) {
    fail("its format is version ", preamble.version, ", and this Fuseline reads versions 1 to ",
         kNewestVersion, ". Compile the model again, or load it with the Fuseline that saved it");
  }
  check_range(file.size(), sizeof(preamble), preamble.header_bytes, 1);
  if (preamble.header_bytes > kMaxHeaderBytes) {
    fail("its header is over ", kMaxHeaderBytes >> 20, " MiB");
  }
  Bundle bundle{std::string(read_part(file, sizeof(preamble), preamble.header_bytes).view())};
  bundle.version = preamble.version;
  if (crc32c(bundle.header) != preamble.header_crc) fail("its header is damaged");
  check_range(file.size(), preamble.section_offset, preamble.section_bytes, kSectionAlignment);

  std::vector<Chunk> chunks;
  const Json header = Json::parse(bundle.header);
  uint64_t end = 0;
  for (const Json& entry : header["blobs"].items()) {
    const uint64_t within = entry["offset"].integer(), size = entry["size"].integer();
    check_range(preamble.section_bytes, within, size, kBlobAlignment);
    // So each byte is read once at most.
    if (within < end) fail("it is damaged: its blobs overlap");
    end = within + size;
    const uint64_t offset = preamble.section_offset + within;
    const auto crcs = entry["crc32c"].items();
    if (crcs.size() != (size + kChunkBytes - 1) / kChunkBytes) fail("it lacks a checksum");
    for (size_t at = 0; at < size; at += kChunkBytes) {
      chunks.push_back({bundle.blobs.size(), at, std::min<size_t>(kChunkBytes, size - at),
                        offset + at, crcs[at / kChunkBytes].integer()});
    }
    if (keep) bundle.blobs.push_back(file.reserve(offset, size));
  }
  // What is checked is the copy, so a file that changes meanwhile is refused.
  parallel_for(chunks.size(), [&](size_t i) {
    const Chunk& chunk = chunks[i];
    const Blob blob = keep ? bundle.blobs[chunk.blob] : file.reserve(chunk.offset, chunk.size);
    const std::string_view part = blob.view().substr(keep ? chunk.start : 0, chunk.size);
    file.fill(part, chunk.offset);
    if (crc32c(part) != chunk.crc) fail("it is damaged: a checksum differs");
  });
  return bundle;
}

Bundle read_file(const std::string& path, bool keep) {
  try {
    return unpack(FileReader(path), keep);
  } catch (const Error& error) {
    fail<BadFile>("Cannot load '", path, "': ", error.what(), ".");
  }
}

}  // namespace

Bundle read_bundle(const std::string& path) { return read_file(path, true); }

std::string read_header(const std::string& path) { return read_file(path, false).header; }

Bundle unpack_bundle(const Blob& file) {
  try {
    return unpack(MemoryReader(file));
  } catch (const Error& error) {
    fail<BadFile>("Cannot load a program from memory: ", error.what(), ".");
  }
}

}  // namespace fuseline
