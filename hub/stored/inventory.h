// Which files in the Hugging Face cache and in the folder of imports belong to which model.
//
// A *holding* is what one name stands for: a quant of a repository in all its cached revisions, an import with the
// safetensors that it was made from, or a repository's partial downloads. Other programs share the Hugging Face cache,
// and their files, such as a diffusion model or safetensors that were never imported, are in no holding.
#pragma once

#include "hub/stored/cache_walk.h"
#include "hub/stored_models.h"

namespace moraine::hub {

// The QUANT in the name of a repository's partial downloads. They are named by checksum, so their quant is unknown.
inline constexpr std::string_view kPartialQuant = "partial";

struct Holding {
  StoredModel model;  // `reference` and `path` are empty unless it is ready
  std::string fault;  // why it is not ready

  std::string repository;           // ORG/REPO; empty for the import of a folder
  std::vector<std::string> quants;  // each QUANT of ORG/REPO:QUANT that means it, in lower case

  Paths files;      // its own. In a snapshot these are links, whose blobs other files may use too
  Paths shared;     // what goes with the last holding that has it, such as a sidecar
  Paths revisions;  // the first GGUF file of each complete copy, the one in use first
  Paths locks;      // one is held while any of these files is being written

  bool is_ready() const { return fault.empty(); }
  bool is_partial() const { return !quants.empty() && quants.front() == kPartialQuant; }
};

// Sorted by name. `check` changes only which holdings are ready.
std::vector<Holding> take_inventory(const RunCheck& check = {});

}  // namespace moraine::hub
