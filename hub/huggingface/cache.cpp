#include "hub/huggingface/cache.h"

#include <algorithm>

#include "core/ascii.h"
#include "core/units.h"
#include "hub/huggingface/checksum.h"
#include "hub/huggingface/listing.h"
#include "io/file/file.h"

namespace moraine::hub {
namespace {

namespace fs = std::filesystem;

// Named by its contents where those are known, so that commits share it.
std::string blob_name(const std::string& commit, const RepositoryFile& file) {
  if (!file.has_digests()) return sha1(commit + "/" + file.path);
  if (file.parts.empty()) return file.digest;
  std::string digests;
  for (const RepositoryFile& part : file.parts) digests += part.digest;
  return sha1(digests);
}

}  // namespace

Cache::Cache(fs::path root, std::string repository)
    : root_(std::move(root)),
      folder_name_("models--" + repository.replace(repository.find('/'), 1, "--")),
      folder_(root_ / folder_name_) {}

std::string Cache::commit_of(const std::string& revision) const {
  std::error_code error;
  const fs::path ref = folder_ / "refs" / revision;
  if (fs::is_regular_file(ref, error)) return commit_in(ascii::trim(read_text(ref, kKiB)));
  return fs::is_directory(snapshot(revision), error) ? commit_in(revision) : "";
}

void Cache::set_commit(const std::string& revision, const std::string& commit) const {
  // With no line end, which huggingface_hub would take for part of the commit.
  if (revision != commit && commit_of(revision) != commit) replace_text(folder_ / "refs" / revision, commit);
}

std::vector<std::string> Cache::commits() const {
  std::error_code error;
  std::vector<std::string> found;
  for (const fs::directory_entry& each : fs::directory_iterator(folder_ / "snapshots", error)) {
    found.push_back(each.path().filename());
  }
  std::ranges::sort(found, std::greater(),
                    [&](const std::string& commit) { return fs::last_write_time(snapshot(commit), error); });
  return found;
}

fs::path Cache::snapshot(const std::string& commit) const { return folder_ / "snapshots" / commit; }

std::vector<RepositoryFile> Cache::files_in(const std::string& commit) const {
  std::error_code error;
  std::vector<RepositoryFile> files;
  for (const fs::directory_entry& each : fs::recursive_directory_iterator(snapshot(commit), error)) {
    if (!each.is_regular_file(error)) continue;
    files.push_back({.path = each.path().lexically_relative(snapshot(commit)), .size = each.file_size(error)});
  }
  return files;
}

Cache::Entry Cache::entry(const std::string& commit, const RepositoryFile& file) const {
  const std::string name = blob_name(commit, file);
  return {file, snapshot(commit) / file.path, folder_ / "blobs" / name, folder_ / "blobs" / (name + ".incomplete"),
          lock_of(name)};
}

fs::path Cache::lock_of(const std::string& blob) const { return root_ / ".locks" / folder_name_ / (blob + ".lock"); }

void Cache::create() const {
  std::error_code error;
  fs::create_directories(folder_ / "snapshots", error);
  if (error) cannot_write(folder_, error.value());
}

fs::path Cache::Entry::stored() const {
  std::error_code error;
  if (fs::file_size(blob, error) == file.size) return blob;
  // Where there are no links, the snapshot holds the bytes.
  return !fs::is_symlink(link, error) && fs::file_size(link, error) == file.size ? link : fs::path();
}

uint64_t Cache::Entry::partial_bytes() const {
  std::error_code error;
  const uint64_t bytes = fs::file_size(partial, error);
  return error || bytes > file.size ? 0 : bytes;
}

void Cache::Entry::publish() const {
  if (stored() == link || replace_link(link, blob.lexically_relative(link.parent_path()))) return;
  std::error_code error;
  fs::rename(blob, link, error);
  if (error) cannot_write(link, error.value());
}

}  // namespace moraine::hub
