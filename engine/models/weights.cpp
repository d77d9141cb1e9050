#include "engine/models/weights.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "core/half.h"

namespace moraine {
namespace {

std::vector<int64_t> without_trailing_ones(std::vector<int64_t> shape) {
  while (shape.size() > 1 && shape.back() == 1) shape.pop_back();
  return shape;
}

// Decodes rows [first, first + count) of the tensor to F32.
void read_floats(const GgufTensor& tensor, int64_t first, int64_t count, float* out) {
  const size_t row_bytes = bytes_of(*tensor.type, tensor.shape[0]);
  std::vector<std::byte> stored(count * row_bytes);
  tensor.file->read(tensor.offset + first * row_bytes, stored);
  decode(*tensor.type, stored.data(), count * tensor.shape[0], out);
}

void read_transposed(const GgufTensor& tensor, RowRuns runs, uint16_t* out) {
  const int64_t cols = tensor.shape[0];
  std::vector<float> values(runs.count * cols);
  for (int64_t first = runs.first; first < tensor.shape[1]; first += runs.period) {
    read_floats(tensor, first, runs.count, values.data());
    for (int64_t col = 0; col < cols; ++col) {
      for (int row = 0; row < runs.count; ++row) *out++ = float_to_half(values[row * cols + col]);
    }
  }
}

int count_picked(const std::vector<RowRuns>& picks, int rows) {
  int count = 0;
  for (const RowRuns& runs : picks) count += rows / runs.period * runs.count;
  return count;
}

}  // namespace

void Weights::reject(const GgufTensor& tensor, std::string_view problem) {
  bad_input("{}: tensor {} {}", quote(tensor.file->path().native()), quote(tensor.name), problem);
}

void Weights::require_whole_vectors(const GgufTensor& tensor) {
  if (tensor.shape[0] % 8 != 0)
    reject(tensor, fmt::format("has rows of {}, expected a multiple of 8", tensor.shape[0]));
}

const GgufTensor* Weights::find_if_present(const std::string& name) const {
  if (const GgufTensor* tensor = files_.find(name)) return tensor;
  for (const std::string& other : other_spellings(name)) {
    if (const GgufTensor* tensor = files_.find(other)) return tensor;
  }
  return nullptr;
}

const GgufTensor& Weights::find(const std::string& name) const {
  const GgufTensor* tensor = find_if_present(name);
  if (tensor == nullptr) bad_input("{}: tensor {} is missing", quote(files_.path().native()), quote(name));
  return *tensor;
}

const GgufTensor& Weights::take(const std::string& name, std::vector<int64_t> shape) {
  const GgufTensor& tensor = find(name);
  if (!tensor.type) {
    std::vector<std::string_view> supported;
    supported.reserve(kDTypes.size());
    for (const DTypeInfo& type : kDTypes) supported.push_back(type.name);
    const std::string_view fork_name = ik_llama_type_name(tensor.type_id);
    const std::string guess = fork_name.empty() ? "" : fmt::format("seems to be in ik_llama.cpp's {}: it ", fork_name);
    reject(tensor, fmt::format("{}has the unsupported type {} (supported: {})", guess, gguf_type_name(tensor.type_id),
                               fmt::join(supported, ", ")));
  }
  return take_any_type(name, std::move(shape));
}

const GgufTensor& Weights::take_any_type(const std::string& name, std::vector<int64_t> shape) {
  const GgufTensor& tensor = find(name);
  shape = without_trailing_ones(std::move(shape));
  if (without_trailing_ones(tensor.shape) != shape) {
    reject(tensor,
           fmt::format("has the shape [{}], expected [{}]", fmt::join(tensor.shape, ", "), fmt::join(shape, ", ")));
  }
  used_.insert(&tensor);
  return tensor;
}

bool Weights::has_any_starting(std::string_view prefix) const {
  const auto matches = [&](const GgufTensor& tensor) { return tensor.name.starts_with(prefix); };
  return std::ranges::any_of(files_.shards(),
                             [&](const Gguf& shard) { return std::ranges::any_of(shard.tensors, matches); });
}

int Weights::cols_of(const std::string& name) const {
  const GgufTensor& tensor = find(name);
  if (tensor.shape[0] < 8 || tensor.shape[0] > kMaxWidth) {
    reject(tensor, fmt::format("has rows of {}, expected 8 to {}", tensor.shape[0], kMaxWidth));
  }
  return static_cast<int>(tensor.shape[0]);
}

int Weights::rows_of(const std::string& name) const {
  const GgufTensor& tensor = find(name);
  if (tensor.shape.size() < 2 || tensor.shape[1] < 1 || tensor.shape[1] > 1 << 24) {
    reject(tensor, fmt::format("has the shape [{}], expected 1 to {} rows", fmt::join(tensor.shape, ", "), 1 << 24));
  }
  return static_cast<int>(tensor.shape[1]);
}

int64_t Weights::count_of(const std::string& name) const {
  const std::vector<int64_t>& shape = find(name).shape;
  return std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

// The factors of NVFP4 and FP8 weights: one for a matrix, or one for each expert. The scale of a product's input is for
// engines that round the input to those types too, and would cancel.
const GgufTensor* Weights::take_scales(const std::string& weight_name, int count) {
  const std::string stem = weight_name.substr(0, weight_name.rfind('.'));
  if (const GgufTensor* of_input = files_.find(stem + ".input_scale")) used_.insert(of_input);
  const GgufTensor* scales = files_.find(stem + ".scale");
  if (scales == nullptr || without_trailing_ones(scales->shape) != std::vector<int64_t>{count}) return nullptr;
  if (scales->type != DType::kF32) {
    reject(*scales, fmt::format("has the type {}, expected F32", gguf_type_name(scales->type_id)));
  }
  used_.insert(scales);
  return scales;
}

float Weights::scale_of(const GgufTensor& tensor) {
  float scale = 1;
  if (const GgufTensor* stored = take_scales(tensor.name, 1)) read_floats(*stored, 0, 1, &scale);
  return scale;
}

void Weights::enter_layer(int layer) { earliest_layer_ = layer_ = layer; }

DensePiece& Weights::group(DensePiece::Kind kind, const std::string& name, const std::function<void()>& ask) {
  const auto [known, is_new] = groups_.try_emplace(name, static_cast<int>(pieces_.size()));
  if (is_new) pieces_.push_back({.kind = kind, .layer = layer_, .uses = 0});
  group_ = known->second;
  ask();
  DensePiece& piece = pieces_[std::exchange(group_, std::nullopt).value()];
  ++piece.uses;
  return piece;
}

void Weights::reuse(const Matrix* matrix) {
  const auto entry = std::ranges::find_if(entries_, [&](const Entry& known) { return &known.matrix == matrix; });
  if (entry == entries_.end() || pieces_[entry->piece].layer == DensePiece::kAllLayers) return;
  earliest_layer_ = std::min(earliest_layer_, pieces_[entry->piece].layer);
}

int Weights::piece_for(DensePiece::Kind kind) {
  if (group_) return *group_;
  const auto next = static_cast<int>(pieces_.size());
  if (layer_ == DensePiece::kAllLayers) kind = DensePiece::Kind::kFixed;
  const int piece = kind == DensePiece::Kind::kFixed ? fixed_pieces_.try_emplace(layer_, next).first->second : next;
  if (piece == next) pieces_.push_back({kind, layer_});
  return piece;
}

const ScaledMatrix* Weights::add(Entry entry, DensePiece::Kind kind) {
  std::string copied;
  if (!entry.compute) {
    copied = fmt::format("{} {}", entry.tensor->name, entry.matrix.cols);
    for (const RowRuns& runs : entry.picks) copied += fmt::format(" {}:{}:{}", runs.first, runs.count, runs.period);
  }
  if (const auto known = copies_.find(copied); known != copies_.end()) {
    DensePiece& piece = pieces_[known->second->piece];
    if (piece.layer != DensePiece::kAllLayers) earliest_layer_ = std::min(earliest_layer_, piece.layer);
    if (!group_ && piece.kind != DensePiece::Kind::kFixed) ++piece.uses;
    reread_bytes_ += entry.matrix.bytes();
    return &known->second->matrix;
  }

  entry.piece = piece_for(kind);
  DensePiece& piece = pieces_[entry.piece];
  piece.bytes += round_up(entry.matrix.bytes(), DensePiece::kAlignment);
  if (kind != DensePiece::Kind::kFixed) {
    const bool is_table = piece.kind == DensePiece::Kind::kLookup || piece.kind == DensePiece::Kind::kOutput;
    piece.products += is_table ? 0 : uint64_t{1} * entry.matrix.rows * entry.matrix.cols;
    piece.largest_matrix = std::max<uint64_t>(piece.largest_matrix, entry.matrix.bytes());
  }
  const Entry& added = entries_.emplace_back(std::move(entry));
  if (!copied.empty()) copies_[copied] = &added;
  return &added.matrix;
}

const ScaledMatrix* Weights::add_product(const GgufTensor& tensor, Entry entry, DensePiece::Kind kind) {
  require_whole_vectors(tensor);
  if (tensor.name.starts_with("blk.")) layer_weights_ += uint64_t{1} * entry.matrix.rows * entry.matrix.cols;
  longest_row_ = std::max(longest_row_, entry.matrix.cols);
  return add(std::move(entry), kind);
}

const ScaledMatrix* Weights::part_of_joined(const JoinedMatrix& joined, int cols, int rows) {
  const GgufTensor& tensor = find(joined.name);
  const int all = rows_of(joined.name);
  if (rows >= all) reject(tensor, fmt::format("has {} rows, expected more than {}", all, rows));
  joined_rows_[&tensor] += rows;
  return picked(joined.name, cols, all, {{joined.is_first ? 0 : all - rows, rows, all}});
}

const ScaledMatrix* Weights::matrix(const std::string& name, int cols, int rows) {
  const std::optional<JoinedMatrix> joined = has(name) ? std::nullopt : joined_spelling(name);
  if (joined && has(joined->name)) return part_of_joined(*joined, cols, rows);
  return picked(name, cols, rows, {{0, rows, rows}});
}

const Matrix* Weights::head_matrices(const std::string& name, int cols, int rows, int parts) {
  const int all = rows * parts;
  const GgufTensor& tensor = find(name).shape.size() > 2 ? take(name, {cols, rows, parts}) : take(name, {cols, all});
  return add_product(tensor, {{{nullptr, *tensor.type, all, cols}}, &tensor, {{0, all, all}}},
                     DensePiece::Kind::kInPlace);
}

const ScaledMatrix* Weights::picked(const std::string& name, int cols, int rows, const std::vector<RowRuns>& picks) {
  const GgufTensor& tensor = take(name, {cols, rows});
  return add_product(tensor,
                     {{{nullptr, *tensor.type, count_picked(picks, rows), cols}, scale_of(tensor)}, &tensor, picks},
                     DensePiece::Kind::kMatrix);
}

const GgufTensor& Weights::host_table(int cols) {
  const std::string name(ModelFiles::kTable);
  if (!has(name)) {
    bad_input("{}: tensor {} is missing. If the table has a file of its own, put or link that at {}",
              quote(files_.path().native()), quote(name), quote(files_.table_file().native()));
  }
  const std::vector<int64_t>& shape = find(name).shape;
  const GgufTensor& tensor = take(name, {cols, shape.size() > 1 ? shape[1] : 2});
  require_whole_vectors(tensor);
  return tensor;
}

const Matrix* Weights::transposed(const std::string& name, int cols, int rows, RowRuns runs) {
  const GgufTensor& tensor = take(name, {cols, rows});
  const auto compute = [&tensor, runs](std::byte* out) {
    read_transposed(tensor, runs, reinterpret_cast<uint16_t*>(out));
  };
  return add_product(tensor,
                     {.matrix = {{nullptr, DType::kF16, rows / runs.period * cols, runs.count}}, .compute = compute},
                     DensePiece::Kind::kInPlace);
}

const Matrix* Weights::table(const std::string& name, int cols, int rows) {
  return as_floats(take(name, {cols, rows}), cols, rows);
}

const Matrix* Weights::vectors(const std::string& name, int size, int count) {
  return without_trailing_ones(find(name).shape).size() == 1 ? vector(name, size * count) : table(name, size, count);
}

const Matrix* Weights::taps(const std::string& name, int count, int channels) {
  if (without_trailing_ones(find(name).shape).size() < 3) return table(name, count, channels);
  return as_floats(take(name, {count, 1, channels}), count, channels);
}

const Matrix* Weights::as_floats(const GgufTensor& tensor, int cols, int rows) {
  const ScaledMatrix shape{{nullptr, DType::kF32, rows, cols}};
  Entry entry{shape, &tensor, {{0, rows, rows}}};
  if (tensor.type != DType::kF32) {
    entry = {.matrix = shape, .compute = [&tensor, rows](std::byte* out) {
               read_floats(tensor, 0, rows, reinterpret_cast<float*>(out));
             }};
  }
  return tensor.name.starts_with("blk.") ? add(std::move(entry)) : add_for_all_layers(std::move(entry));
}

const Matrix* Weights::bias(const ScaledMatrix& matrix, const std::string& name, int size,
                            const std::vector<RowRuns>& picks) {
  const GgufTensor& tensor = take(name, {size});
  const auto compute = [&tensor, size, picks, scale = matrix.scale](std::byte* bytes) {
    std::vector<float> values(size);
    read_floats(tensor, 0, 1, values.data());
    for (float& value : values) value /= scale;
    auto* out = reinterpret_cast<float*>(bytes);
    for (const RowRuns& runs : picks) {
      for (int first = runs.first; first < size; first += runs.period)
        out = std::copy_n(&values[first], runs.count, out);
    }
  };
  return add({.matrix = {{nullptr, DType::kF32, 1, count_picked(picks, size)}}, .compute = compute});
}

const Matrix* Weights::indices(const std::string& name, int cols, int rows, int limit) {
  constexpr uint32_t kI32 = 26;
  const GgufTensor& tensor = take_any_type(name, {cols, rows});
  if (tensor.type_id != kI32)
    reject(tensor, fmt::format("has the type {}, expected I32", gguf_type_name(tensor.type_id)));
  const auto compute = [&tensor, limit, count = size_t{1} * cols * rows](std::byte* out) {
    tensor.file->read(tensor.offset, {out, count * sizeof(int32_t)});
    for (const int32_t index : std::span(reinterpret_cast<const int32_t*>(out), count)) {
      if (index < 0 || index >= limit) reject(tensor, fmt::format("holds {}, expected 0 to {}", index, limit - 1));
    }
  };
  return add({.matrix = {{nullptr, DType::kF32, rows, cols}}, .compute = compute});
}

// Whichever layer asks first, later ones may use it too.
const Matrix* Weights::add_for_all_layers(Entry entry) {
  const int layer = std::exchange(layer_, DensePiece::kAllLayers);
  const Matrix* matrix = add(std::move(entry));
  layer_ = layer;
  return matrix;
}

const Matrix* Weights::constant(const std::vector<float>& values) {
  return add_for_all_layers(
      {.matrix = {{nullptr, DType::kF32, 1, static_cast<int>(values.size())}},
       .compute = [values](std::byte* out) { std::memcpy(out, values.data(), values.size() * sizeof(float)); }});
}

const Matrix* Weights::ones(int size) {
  const Matrix*& shared = ones_[size];
  if (shared == nullptr) shared = constant(std::vector<float>(size, 1));
  return shared;
}

std::vector<float> Weights::read(const std::string& name, int size) {
  std::vector<float> values(size);
  read_floats(take(name, {size}), 0, 1, values.data());
  return values;
}

void Weights::require_all_used() const {
  for (const auto& [tensor, rows] : joined_rows_) {
    if (rows != tensor->shape[1]) reject(*tensor, fmt::format("has {} rows, expected {}", tensor->shape[1], rows));
  }
  for (const Gguf& shard : files_.shards()) {
    for (const GgufTensor& tensor : shard.tensors) {
      const auto starts_name = [&](const std::string& prefix) { return tensor.name.starts_with(prefix); };
      if (used_.contains(&tensor) || std::ranges::any_of(ignored_, starts_name)) continue;
      reject(tensor, "is no part of this architecture as Moraine knows it");
    }
  }
}

DType Weights::usual_type() const {
  std::map<DType, uint64_t> bytes;
  for (const Entry& entry : entries_) {
    if (pieces_[entry.piece].products > 0) bytes[entry.matrix.type] += entry.matrix.bytes();
  }
  const auto most = std::ranges::max_element(bytes, {}, [](const auto& counted) { return counted.second; });
  return most == bytes.end() ? DType::kF32 : most->first;
}

size_t Weights::dense_bytes() const {
  size_t bytes = 0;
  for (const DensePiece& piece : pieces_) bytes += piece.bytes;
  return bytes;
}

}  // namespace moraine
