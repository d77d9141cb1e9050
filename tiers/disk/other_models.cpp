#include "tiers/disk/other_models.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "core/log.h"
#include "core/units.h"

namespace moraine::disk {
namespace {

std::string name_of(const BlockKey& id, const std::optional<Header>& header) {
  return quote(header ? header->model_name : file_name(id, Part::kIndex));
}

}  // namespace

OtherModels::OtherModels(const Folder& folder, const std::function<bool(const BlockKey&)>& is_open, bool automatic)
    : folder_(folder) {
  for (const BlockKey& id : folder.models()) {
    if (folder.is_off_limits(id)) continue;
    Model model{.id = id, .header = read_header(folder, id)};
    if (is_open(id)) continue;
    if (automatic && model.header)
      model.reserved = BlockFile(folder, *model.header, BlockFile::Access::kRead).reserved_cells();
    model.bytes = counted_bytes(model);
    names_.push_back(name_of(id, model.header));
    reserved_bytes_ += std::max(folder.bytes_of(id), model.bytes) - model.bytes;
    if (model.bytes > 0) models_.push_back(std::move(model));
  }
}

OtherModels::~OtherModels() {
  for (Model& model : models_) report(model);
}

uint64_t OtherModels::bytes() const {
  uint64_t total = 0;
  for (const Model& model : models_) total += model.bytes;
  return total;
}

// Ranking a model's blocks means reading its index, so that is put off until room is needed. Each round either gives
// one more model its Compactor or, once all have one, evicts the excess across them. Sizes are measured again after
// each round, since the file system's figures differ from the estimates.
void OtherModels::shrink_to(uint64_t limit) {
  while (bytes() > limit) {
    const auto unready = std::ranges::find_if(models_, [](const Model& model) { return !model.compactor; });
    if (unready == models_.end()) {
      plan(bytes() - limit);
      for (Model& model : models_) apply(model);
    } else if (unready->header && BlockFile(folder_, *unready->header, BlockFile::Access::kRead).whole_cells() > 0) {
      BlockFile block_file(folder_, *unready->header, BlockFile::Access::kWrite);
      unready->compactor = std::make_unique<Compactor>(std::move(block_file), unready->reserved);
      unready->bytes = unready->compactor->cells() > unready->reserved ? counted_bytes(*unready) : 0;
    } else {  // Nothing in its files can be read.
      folder_.remove(unready->id);
      measure(*unready);
    }
    std::erase_if(models_, [](const Model& model) { return model.bytes == 0; });
  }
}

void OtherModels::apply(Model& model) {
  if (model.keep == model.compactor->cells()) return;
  if (model.keep == 0) {
    folder_.remove(model.id);
  } else {
    model.compactor->shrink_to(model.keep);
  }
  measure(model);
}

uint64_t OtherModels::counted_bytes(const Model& model) const {
  if (model.reserved == 0) return folder_.bytes_of(model.id);
  const Geometry& geometry = model.header->geometry;
  const int cells = BlockFile(folder_, *model.header, BlockFile::Access::kRead).whole_cells();
  return std::max(cells - model.reserved, 0) * (geometry.block_bytes() + geometry.record_bytes());
}

// A running model takes its room a block at a time, so the log gets a line whenever the total has doubled.
void OtherModels::measure(Model& model) {
  const uint64_t before = std::exchange(model.bytes, counted_bytes(model));
  model.deleted += before - std::min(before, model.bytes);
  if (model.deleted >= 2 * model.reported || model.bytes == 0) report(model);
}

void OtherModels::report(Model& model) const {
  if (std::exchange(model.reported, model.deleted) == model.deleted) return;
  log::warning("deleted KV blocks of {} from {} to stay within kv.disk: {} so far", name_of(model.id, model.header),
               quote(folder_.path().native()), format_bytes(model.deleted));
}

// Chooses all the victims before any block moves, so that none is moved only to be dropped.
void OtherModels::plan(uint64_t excess) {
  for (Model& model : models_) model.keep = model.compactor->cells();
  for (uint64_t freed = 0; freed < excess;) {
    Model& oldest = *std::ranges::min_element(
        models_, {}, [](const Model& model) { return model.compactor->stamp_beyond(model.keep - 1); });
    if (--oldest.keep == oldest.reserved) return;  // It has no more to give, so the rest is planned after measuring.
    freed += oldest.compactor->geometry().block_bytes() + oldest.compactor->geometry().record_bytes();
  }
}

}  // namespace moraine::disk
