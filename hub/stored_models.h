// The models that are on this machine already: GGUF files in the Hugging Face cache, and Moraine's imports.
//
// Only folders and GGUF headers are read. Nothing is downloaded, imported or written, so any thread may call these.
// hub/stored/ has the details: which files make up a model, how a name finds one, and how one is removed.
#pragma once

#include <cstdint>
#include <ctime>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

namespace moraine::hub {

struct StoredModel {
  // Unique in any letter case: ORG/REPO:QUANT for a GGUF model, ORG/REPO for the import of a repository, and the
  // folder's name for the import of a folder. `list` shows it, `remove` takes it, and the HTTP APIs use it.
  std::string name;
  std::string reference;       // a MODEL that leads to `path` with no network: hf:..., or else the path
  std::filesystem::path path;  // the GGUF file or first shard, complete and ready to open
  uint64_t bytes = 0;          // with its sidecars, its older revisions and the safetensors that it was made from
  std::time_t modified = 0;    // when it was downloaded or imported
};

// Is given a model whose headers are sound, and throws an Error if it cannot be run.
using RunCheck = std::function<void(const std::filesystem::path&)>;

// Sorted by name. What is incomplete or damaged is left out, and so is what `check` refuses. Only the engine knows the
// architectures, so `list` passes cli::check_runnable.
std::vector<StoredModel> stored_models(const RunCheck& check = {});

}  // namespace moraine::hub
