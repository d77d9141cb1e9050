#pragma once

#include <memory>

#include "tiers/disk/compactor.h"

namespace moraine::disk {

// The files of the other models in the tier's folder, which count against the same cap and are evicted to make room for
// the running model. Files that this user may not change are left alone, like any that are not the tier's.
class OtherModels {
 public:
  // Reads every header, so a file of an unknown version is refused before anything is changed.
  // The files of an open store are left to it. Under an `automatic` cap, their reserved cells are neither counted nor
  // given up.
  OtherModels(const Folder& folder, const std::function<bool(const BlockKey&)>& is_open, bool automatic);
  OtherModels(const OtherModels&) = delete;
  OtherModels& operator=(const OtherModels&) = delete;
  ~OtherModels();

  // The models' names, for the log, and the bytes that were left uncounted, both as at opening.
  const std::vector<std::string>& names() const { return names_; }
  uint64_t reserved_bytes() const { return reserved_bytes_; }

  uint64_t bytes() const;
  // Evicts the models' blocks, in the order of a Compactor but across models, until they take at most `limit` bytes.
  // Logs what it deletes.
  void shrink_to(uint64_t limit);

 private:
  struct Model {
    BlockKey id;
    std::optional<Header> header;
    int reserved = 0;                      // cells
    uint64_t bytes = 0;                    // that count against the cap
    std::unique_ptr<Compactor> compactor;  // made on first need
    int keep = 0;                          // cells, while planning
    uint64_t deleted = 0;                  // bytes
    uint64_t reported = 0;                 // the part of `deleted` that the log has mentioned
  };

  void plan(uint64_t excess);
  void apply(Model& model);
  uint64_t counted_bytes(const Model& model) const;
  void measure(Model& model);
  void report(Model& model) const;

  const Folder& folder_;
  std::vector<Model> models_;
  std::vector<std::string> names_;
  uint64_t reserved_bytes_ = 0;
};

}  // namespace moraine::disk
