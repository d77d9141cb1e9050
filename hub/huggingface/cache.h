#pragma once

#include <filesystem>
#include <vector>

#include "hub/huggingface/repository_file.h"
#include "io/file/cache_files.h"

namespace moraine::hub {

// One repository's part of the cache that huggingface_hub and its users share:
//   models--ORG--REPO/blobs/DIGEST[.incomplete]
//   models--ORG--REPO/snapshots/COMMIT/PATH, a link to a blob
//   models--ORG--REPO/refs/BRANCH, which holds a commit
//   .locks/models--ORG--REPO/DIGEST.lock
class Cache {
 public:
  Cache(std::filesystem::path root, std::string repository);

  const std::filesystem::path& root() const { return root_; }
  // models--ORG--REPO
  const std::string& folder_name() const { return folder_name_; }
  const std::filesystem::path& folder() const { return folder_; }
  // The file that is locked while the blob of this name is downloaded.
  std::filesystem::path lock_of(const std::string& blob) const;

  // Empty if that revision has never been downloaded.
  std::string commit_of(const std::string& revision) const;
  void set_commit(const std::string& revision, const std::string& commit) const;
  // The newest first.
  std::vector<std::string> commits() const;

  std::filesystem::path snapshot(const std::string& commit) const;
  // The paths and sizes of the files in a commit's snapshot.
  std::vector<RepositoryFile> files_in(const std::string& commit) const;

  // Where one file of one commit is kept.
  struct Entry {
    RepositoryFile file;
    std::filesystem::path link, blob, partial, lock;

    // The file that has its bytes, going by the size; empty if none.
    std::filesystem::path stored() const;
    uint64_t partial_bytes() const;
    // Makes the file appear in its snapshot, once it is stored.
    void publish() const;
  };
  Entry entry(const std::string& commit, const RepositoryFile& file) const;

  // Makes the folders, before the first download.
  void create() const;

 private:
  std::filesystem::path root_;
  std::string folder_name_;
  std::filesystem::path folder_;
};

}  // namespace moraine::hub
