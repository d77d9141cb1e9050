#include "tiers/disk/disk_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <chrono>
#include <set>
#include <thread>

#include "core/error.h"

namespace moraine::disk {
namespace {

namespace fs = std::filesystem;

constexpr const char* kNote = "kv-holder";
// In the order of removal: blocks never outlast their notes.
constexpr std::array kParts = {Part::kBlocks, Part::kIndex, Part::kNotes};

[[noreturn]] void cannot(std::string_view action, const fs::path& path, int error) {
  fail(Fault::kInternal, "the KV disk tier cannot {} {}: {}", action, quote(path.native()), system_message(error));
}

std::optional<BlockKey> id_in(std::string_view name) {
  constexpr size_t kPrefix = 3, kDigits = 16;
  if (name.size() < kPrefix + 2 * kDigits) return std::nullopt;
  BlockKey id;
  const char* digits = name.data() + kPrefix;
  std::from_chars(digits, digits + kDigits, id.high, 16);
  std::from_chars(digits + kDigits, digits + 2 * kDigits, id.low, 16);
  const bool is_ours = std::ranges::any_of(kParts, [&](Part part) { return name == file_name(id, part); });
  return is_ours ? std::optional(id) : std::nullopt;
}

// The status of a folder's entry, without following a link. All zero if there is no such entry.
struct stat status_at(int folder, const std::string& name) {
  struct stat status{};
  fstatat(folder, name.c_str(), &status, AT_SYMLINK_NOFOLLOW);
  return status;
}

uint64_t bytes_in(const struct stat& status) { return std::max<uint64_t>(status.st_size, status.st_blocks * 512); }

}  // namespace

std::string file_name(const BlockKey& id, Part part) {
  constexpr std::array kSuffixes = {"index", "blocks", "notes"};
  return fmt::format("kv-{}.{}", id.hex(), kSuffixes[static_cast<size_t>(part)]);
}

void Folder::create(const fs::path& path) {
  fs::path partial;
  for (const fs::path& component : path) {
    partial /= component;
    if (access(partial.c_str(), F_OK) == 0) continue;
    if (mkdir(partial.c_str(), S_IRWXU) != 0 && errno != EEXIST) cannot("create the folder", partial, errno);
  }
}

Folder::Folder(fs::path path)
    : path_(std::move(path)), handle_(::open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)) {
  if (!handle_) cannot("open the folder", path_, errno);
}

Folder::~Folder() {
  if (!locked_ || !handle_) return;
  if (S_ISREG(status_at(handle_.descriptor(), kNote).st_mode)) unlinkat(handle_.descriptor(), kNote, 0);
}

// The lock is on the folder, so that deleting a file cannot let a second process in. The note only names the holder.
void Folder::lock() {
  constexpr int kAttempts = 10;  // `holder` takes the lock for a moment.
  for (int attempt = 1; flock(handle_.descriptor(), LOCK_EX | LOCK_NB) != 0; ++attempt) {
    if (errno != EWOULDBLOCK) cannot("lock the folder", path_, errno);
    if (attempt == kAttempts) {
      fail(Fault::kInternal, "the KV folder {} is in use by {}; stop it, or set another kv.dir", quote(path_.native()),
           read_note());
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  locked_ = true;

  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  const std::string text = fmt::format("process {} ({}) on {}\n", getpid(), program_invocation_short_name, host.data());
  if (S_ISREG(status_at(handle_.descriptor(), kNote).st_mode)) unlinkat(handle_.descriptor(), kNote, 0);
  const Handle note(openat(handle_.descriptor(), kNote, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR));
  if (note) note.write(0, std::as_bytes(std::span(text)));  // A full disk is no reason to refuse.
}

std::optional<std::string> Folder::holder() const {
  if (flock(handle_.descriptor(), LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK) return read_note();
  flock(handle_.descriptor(), LOCK_UN);
  return std::nullopt;
}

std::string Folder::read_note() const {
  const Handle note(openat(handle_.descriptor(), kNote, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
  std::string text(200, '\0');
  note.read(0, std::as_writable_bytes(std::span(text)));
  text.erase(std::ranges::find_if(text, [](char c) { return c < ' ' || c > '~'; }), text.end());
  return text.starts_with("process ") ? text : "another process";
}

void Folder::require_writable() const {
  if (faccessat(handle_.descriptor(), ".", W_OK | X_OK, AT_EACCESS) != 0) cannot("write to the folder", path_, errno);
}

std::vector<BlockKey> Folder::models() const {
  std::set<BlockKey> ids;
  std::error_code error;
  for (fs::directory_iterator entry(path_, error), end; !error && entry != end; entry.increment(error)) {
    const std::string name = entry->path().filename();
    const std::optional<BlockKey> id = id_in(name);
    if (id && S_ISREG(status_at(handle_.descriptor(), name).st_mode)) ids.insert(*id);
  }
  if (error) cannot("list the folder", path_, error.value());
  return {ids.begin(), ids.end()};
}

bool Folder::is_off_limits(const BlockKey& id) const {
  return std::ranges::any_of(kParts, [&](Part part) {
    return faccessat(handle_.descriptor(), file_name(id, part).c_str(), R_OK | W_OK, AT_EACCESS) != 0 &&
           errno == EACCES;
  });
}

uint64_t Folder::bytes_of(const BlockKey& id) const {
  uint64_t bytes = 0;
  for (const Part part : kParts) {
    const struct stat status = status_at(handle_.descriptor(), file_name(id, part));
    if (S_ISREG(status.st_mode)) bytes += bytes_in(status);
  }
  return bytes;
}

Handle Folder::open(const std::string& name, int flags) const {
  const mode_t mode = status_at(handle_.descriptor(), name).st_mode;
  if (mode != 0 && !S_ISREG(mode)) {
    if ((flags & O_ACCMODE) == O_RDONLY) return Handle();
    fail(Fault::kInternal, "{} is not a regular file, and the KV disk tier needs its name; move it away",
         quote((path_ / name).native()));
  }
  Handle file(openat(handle_.descriptor(), name.c_str(), flags | O_NOFOLLOW | O_CLOEXEC, S_IRUSR | S_IWUSR));
  if (!file) {
    const bool absent = errno == ENOENT && (flags & O_CREAT) == 0;
    if (!absent && (flags & O_DIRECT) == 0) cannot("open", path_ / name, errno);
  } else if ((flags & O_ACCMODE) != O_RDONLY && (mode & (S_IRWXG | S_IRWXO)) != 0) {
    fchmod(file.descriptor(), S_IRUSR | S_IWUSR);
  }
  return file;
}

void Folder::remove(const BlockKey& id) const {
  for (const Part part : kParts) {
    const std::string name = file_name(id, part);
    if (!S_ISREG(status_at(handle_.descriptor(), name).st_mode)) continue;
    if (unlinkat(handle_.descriptor(), name.c_str(), 0) != 0 && errno != ENOENT) cannot("remove", path_ / name, errno);
  }
}

}  // namespace moraine::disk
