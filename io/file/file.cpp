#include "io/file/file.h"

#include <fcntl.h>
#include <iconv.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <memory>
#include <random>

#include "core/byte_order_mark.h"
#include "core/error.h"
#include "core/units.h"
#include "io/file/pipe_use.h"

namespace moraine {
namespace {

Descriptor open_to_read(const std::filesystem::path& path, int flags) {
  Descriptor descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC | flags));
  if (!descriptor && errno == EMFILE) {
    fail(Fault::kInternal,
         "cannot open {}: too many open files. A model needs one for each shard; raise the hard limit "
         "(`ulimit -Hn`, or LimitNOFILE in a systemd unit)",
         quote(path.native()));
  }
  if (!descriptor) bad_input("cannot open {}: {}", quote(path.native()), system_message(errno));
  return descriptor;
}

// Some file systems open a file for direct I/O and then refuse the reads.
bool make_direct(int descriptor) {
  alignas(File::kDirectAlignment) std::array<std::byte, File::kDirectAlignment> sector{};
  if (fcntl(descriptor, F_SETFL, O_DIRECT) == 0 && pread(descriptor, sector.data(), sector.size(), 0) >= 0) return true;
  fcntl(descriptor, F_SETFL, 0);
  return false;
}

bool page_in_core(int descriptor, uint64_t offset) {
  static const auto page = static_cast<uint64_t>(getpagesize());
  void* address = mmap(nullptr, page, PROT_NONE, MAP_SHARED, descriptor, static_cast<off_t>(offset / page * page));
  if (address == MAP_FAILED) return false;
  unsigned char state = 0;
  mincore(address, page, &state);
  munmap(address, page);
  return (state & 1) != 0;
}

}  // namespace

// Opening a FIFO must not hang.
File::File(std::filesystem::path path, bool try_direct)
    : path_(std::move(path)), descriptor_(open_to_read(path_, O_NONBLOCK)) {
  struct stat status{};
  if (fstat(descriptor(), &status) != 0 || !S_ISREG(status.st_mode)) {
    bad_input("{} is not a regular file", quote(path_.native()));
  }
  size_ = static_cast<uint64_t>(status.st_size);
  identity_ = {status.st_size,        static_cast<int64_t>(status.st_ino),
               status.st_mtim.tv_sec, status.st_mtim.tv_nsec,
               status.st_ctim.tv_sec, status.st_ctim.tv_nsec};
  bulk_descriptor_ = open_to_read(path_, 0);
  posix_fadvise(bulk_descriptor_.get(), 0, 0, POSIX_FADV_RANDOM);
  direct_ = try_direct && make_direct(bulk_descriptor_.get());
  // To a user who may not write the file, the kernel reports every page as cached, even those past the end.
  shows_cache_ = !page_in_core(descriptor(), size_ + kGiB);
}

void File::close_second_descriptor() {
  bulk_descriptor_ = Descriptor();
  direct_ = false;
}

void File::read(uint64_t offset, std::span<std::byte> out) const {
  while (!out.empty()) {
    const ssize_t count = pread(descriptor(), out.data(), out.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) cannot_read(errno);
    if (count == 0) ends_early(offset);
    offset += count;
    out = out.subspan(count);
  }
}

void File::read_direct(uint64_t offset, std::span<std::byte> out) const {
  const size_t wanted = std::min<uint64_t>(out.size(), size_ - std::min(offset, size_));
  const ssize_t count = pread(bulk_descriptor(), out.data(), out.size(), static_cast<off_t>(offset));
  // A refused or short direct read is finished by a buffered one, which reports real failures.
  const size_t done = std::min<size_t>(std::max<ssize_t>(count, 0), wanted);
  read(offset + done, out.subspan(done, wanted - done));
}

bool File::seems_cached(uint64_t offset, uint64_t bytes) const {
  // The read below may bring its page in, which would mislead the next run if that asked about the same one.
  thread_local std::mt19937_64 random(std::random_device{}());
  const uint64_t sample = offset + random() % bytes;
  if (shows_cache_) return page_in_core(descriptor(), sample);
  std::byte byte{};
  const iovec target{&byte, 1};
  return preadv2(descriptor(), &target, 1, static_cast<off_t>(sample), RWF_NOWAIT) >= 0 || errno != EAGAIN;
}

void File::cannot_read(int error) const {
  fail(Fault::kInternal, "cannot read {}: {}", quote(path_.native()), system_message(error));
}

void File::ends_early(uint64_t offset) const {
  bad_input("{} has no byte {}: it was truncated while in use", quote(path_.native()), offset);
}

namespace {

// What Notepad calls "Unicode", and PowerShell's > writes. `text` starts with its byte-order mark.
std::string from_utf16(std::string text, const std::filesystem::path& file) {
  std::string result(2 * text.size(), '\0');
  char* in = text.data();
  char* out = result.data();
  size_t in_left = text.size();
  size_t out_left = result.size();
  if (iconv_t converter = iconv_open("UTF-8", "UTF-16"); reinterpret_cast<intptr_t>(converter) != -1) {
    iconv(converter, &in, &in_left, &out, &out_left);
    iconv_close(converter);
  }
  result.resize(result.size() - out_left);
  if (in_left > 0) {
    bad_input("{} line {}: cannot be read as UTF-16: save it again as UTF-8", quote(file.native()),
              std::ranges::count(result, '\n') + 1);
  }
  return result;
}

}  // namespace

std::string read_text(const std::filesystem::path& path, size_t limit) {
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "rbe"), std::fclose);
  if (!file) bad_input("cannot open {}: {}", quote(path.native()), system_message(errno));
  if (lseek(fileno(file.get()), 0, SEEK_CUR) < 0) has_drained_a_pipe = true;
  std::string text;
  std::array<char, 4096> piece{};
  while (std::feof(file.get()) == 0 && std::ferror(file.get()) == 0) {
    const size_t count = std::fread(piece.data(), 1, piece.size(), file.get());
    text.append(piece.data(), count);
    if (text.size() > limit) bad_input("{} is longer than the limit of {}", quote(path.native()), format_bytes(limit));
  }
  if (std::ferror(file.get()) != 0) bad_input("cannot read {}: {}", quote(path.native()), system_message(errno));
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) return from_utf16(std::move(text), path);
  text.erase(0, utf8_mark_bytes(text));
  return text;
}

}  // namespace moraine
