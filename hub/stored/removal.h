// Deletes holdings. A blob stays while any other file in the Hugging Face cache leads to it, and a link that leads out
// of the caches is deleted without being followed.
#pragma once

#include <span>

#include "hub/stored/inventory.h"
#include "io/file/descriptor.h"

namespace moraine::hub {

// The constructor decides and checks, and changes nothing. So a refusal leaves every model whole.
class Removal {
 public:
  // `chosen` point into `all`. Throws if another process is writing one of them, or if one cannot be deleted.
  Removal(std::span<const Holding> all, std::span<const Holding* const> chosen);

  // Returns the bytes that were freed. If it is cut short, what remains of a GGUF model still has a name to remove.
  uint64_t carry_out();

  // The files outside the caches that the holdings' links lead to, which stay.
  const Paths& outside() const { return outside_; }

 private:
  void take_lock(const Holding& holding, const std::filesystem::path& lock);
  void add_entry(const Holding& holding, const std::filesystem::path& entry);
  void spare_what_others_use();
  void tidy(const std::string& repository) const;

  std::filesystem::path hub_, imports_;  // with links resolved
  std::vector<std::string> repositories_;
  Paths entries_;  // places in snapshots and imports, and loose blobs
  Paths blobs_;    // places that entries_ lead to
  Paths outside_;
  Paths locked_;
  std::vector<Descriptor> locks_;  // keep downloads and imports out until the end
};

}  // namespace moraine::hub
