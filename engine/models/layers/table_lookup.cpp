#include "engine/models/layers/table_lookup.h"

namespace moraine {

TableLookup::TableLookup(ModelBuilder& model, int row_width, HostTable::Lookup lookup)
    : index_(model.shape.table.lookups.size()),
      width_(model.joined("embedding_length_per_layer_input", lookup.rows, row_width)) {
  const GgufTensor& tensor = model.weights.host_table(row_width);
  type_ = *tensor.type;
  scale_ = model.weights.scale_of(tensor);
  model.shape.table.tensor = &tensor;
  model.shape.table.lookups.push_back(std::move(lookup));
}

void TableLookup::run(const Step& step, Rows out, float scale) const {
  const std::byte* rows = step.table_rows[index_] + step.first_row * bytes_of(type_, width_);
  step.backend.run(ops::Embed{.out = out, .table = {rows, type_, out.count, width_}, .scale = scale * scale_});
}

int64_t host_table_rows(ModelBuilder& model, int row_width) {
  const GgufTensor& tensor = model.weights.host_table(row_width);
  return static_cast<int64_t>(tensor.bytes / bytes_of(*tensor.type, row_width));
}

}  // namespace moraine
