#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

#include "io/file/descriptor.h"

namespace moraine {

// A regular file, open for reading. Failures are Errors that name it.
class File {
 public:
  static constexpr size_t kDirectAlignment = 4096;  // a "sector": what direct I/O needs of offsets, sizes and addresses

  // Without `try_direct`, it behaves as on a file system that refuses direct I/O.
  explicit File(std::filesystem::path path, bool try_direct = true);
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  const std::filesystem::path& path() const { return path_; }
  uint64_t size() const { return size_; }
  // Size, inode, and the times of modification and change, at opening. A file that is rewritten or replaced has another
  // identity.
  const std::array<int64_t, 6>& identity() const { return identity_; }
  int descriptor() const { return descriptor_.get(); }

  // Fills `out`. Safe from several threads.
  void read(uint64_t offset, std::span<std::byte> out) const;

  // As read(), but with direct I/O, past the page cache, where the file system allows. `offset` and the address and
  // size of `out` are multiples of kDirectAlignment, and the part of `out` beyond the end of the file is left alone.
  void read_direct(uint64_t offset, std::span<std::byte> out) const;

  // Whether read() would find these bytes in the page cache, judging by one page among them. `bytes` is not 0.
  bool seems_cached(uint64_t offset, uint64_t bytes) const;

  // A file has a second descriptor for direct I/O. Without it, every read goes through the page cache.
  void close_second_descriptor();

 private:
  friend class PendingRead;

  int bulk_descriptor() const { return bulk_descriptor_ ? bulk_descriptor_.get() : descriptor(); }
  [[noreturn]] void cannot_read(int error) const;
  [[noreturn]] void ends_early(uint64_t offset) const;

  std::filesystem::path path_;
  Descriptor descriptor_;
  Descriptor bulk_descriptor_;  // direct if `direct_`, and otherwise buffered with no read-ahead
  bool direct_ = false;
  bool shows_cache_ = false;  // whether mincore() tells the truth about it
  uint64_t size_ = 0;
  std::array<int64_t, 6> identity_{};
};

// The whole of a text file or pipe, in UTF-8 with no byte-order mark. One longer than `limit` bytes is refused.
std::string read_text(const std::filesystem::path& path, size_t limit);

}  // namespace moraine
