#pragma once

#include <filesystem>
#include <string>

#include "core/dtype.h"
#include "io/file/cache_files.h"

// The GGUF files that were made from safetensors, kept in Moraine's cache folder so that each is made once.
namespace moraine {

// Each import is ORIGIN/VERSION/NAME-TYPE.gguf below this folder, beside its stamp and its lock.
std::filesystem::path imports_root();

// The ORIGIN for a folder of the user's, whose links have been resolved. A repository's is its name in the hub's cache.
std::string origin_of_folder(const std::filesystem::path& folder);
inline constexpr std::string_view kFolderOrigin = "folder--";

class ImportedModel {
 public:
  // `origin` and `version` are names for folders.
  ImportedModel(const std::string& origin, const std::string& version, std::string name);

  std::filesystem::path path() const { return path_at(type()); }
  bool exists() const;
  // Of its matrices, once it exists.
  DType type() const;
  SpaceNeed space_for(uint64_t safetensors_bytes) const;

  // Imports the checkpoint in `folder`, unless that has been done, and returns path(). An import by an older
  // importer is made again if it would differ; where that cannot be done, it stays in use.
  std::filesystem::path make_from(const std::filesystem::path& folder) const;

 private:
  std::filesystem::path path_at(DType type) const;
  std::filesystem::path stamp() const;
  void import_from(const std::filesystem::path& folder) const;
  void bring_up_to_date(const std::filesystem::path& folder) const;

  std::string name_;
  std::filesystem::path folder_;
};

bool is_safetensors(const std::filesystem::path& file);

// Whether `folder` has config.json and safetensors, but no GGUF file.
bool is_checkpoint(const std::filesystem::path& folder);

// The import of a folder of the user's. It is made again, in place of the last, when one of the files has changed.
std::filesystem::path import_local(const std::filesystem::path& folder);

}  // namespace moraine
