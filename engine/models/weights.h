#pragma once

#include <deque>
#include <map>
#include <unordered_set>

#include "core/backend.h"
#include "engine/models/dense_piece.h"
#include "engine/models/tensor_aliases.h"
#include "experts/expert_layer.h"
#include "io/gguf/model_files.h"

namespace moraine {

inline constexpr int kMaxWidth = 1 << 18;

// Of every `period` rows of a matrix, the `count` from `first`.
struct RowRuns {
  int first = 0;
  int count = 0;
  int period = 0;
};

// A matrix whose products are to be multiplied by `scale`, the tensor NAME.scale that NVFP4 and FP8 files put beside
// NAME.weight.
struct ScaledMatrix : Matrix {
  float scale = 1;
};

// A model's tensors, from the GGUF headers to the device. It works in two phases, both on the thread that loads:
//
//   1. A family asks for each tensor by its name and expected shape. That reads headers only, and returns a Matrix
//      whose address is stable and whose `data` is still null. So the planner knows every size without the weights.
//   2. DenseMemory fills a buffer on each device with the *dense* weights, and sets each Matrix's `data`. It is made
//      again for each new plan.
//
// Routed experts are only described here, as ExpertLayers, and RoutedExperts loads them. Shapes are in GGUF's order:
// `cols` is the length of a row, which is a projection's inputs, and `rows` is its outputs.
class Weights {
 public:
  explicit Weights(const ModelFiles& files) : files_(files) {}

  // Here and below, a name also finds the tensor under its other spellings: see tensor_aliases.h.
  bool has(const std::string& name) const { return find_if_present(name) != nullptr; }
  bool has_any_starting(std::string_view prefix) const;
  // The extents of a tensor's first and second dimensions.
  int cols_of(const std::string& name) const;
  int rows_of(const std::string& name) const;
  // The number of its values.
  int64_t count_of(const std::string& name) const;

  // A matrix in the file's own type.
  const ScaledMatrix* matrix(const std::string& name, int cols, int rows);
  // For ops::ProjectHeads: `parts` matrices of `rows` rows, one after another, which the file may store as a 3D tensor.
  const Matrix* head_matrices(const std::string& name, int cols, int rows, int parts);
  // Some of a matrix's rows, in the file's own type. It takes fused tensors apart.
  const ScaledMatrix* picked(const std::string& name, int cols, int rows, const std::vector<RowRuns>& picks);
  // The transposes of runs of a matrix's rows, one after another, in F16.
  const Matrix* transposed(const std::string& name, int cols, int rows, RowRuns runs);
  // A table, or a vector, that is decoded to F32 whatever the file's type.
  const Matrix* table(const std::string& name, int cols, int rows);
  // The taps of a depthwise convolution, as a table. The file may have a dimension of 1 between the two.
  const Matrix* taps(const std::string& name, int count, int channels);
  const Matrix* vector(const std::string& name, int size) { return table(name, size, 1); }
  // As table(), but the file may also have the rows as one vector.
  const Matrix* vectors(const std::string& name, int size, int count);
  // The bias of the rows that picked() took for `matrix`. It is divided by the matrix's scale, since a Projection
  // scales the bias too.
  const Matrix* bias(const ScaledMatrix& matrix, const std::string& name, int size, const std::vector<RowRuns>& picks);
  // A table with rows of `cols` values that stays on the host, and that loading leaves alone. See HostTable.
  const GgufTensor& host_table(int cols);
  // The factor that the file has beside a tensor, or 1.
  float scale_of(const GgufTensor& tensor);
  // An I32 tensor, whose values loading checks to be from 0 to below `limit`. The result says F32 only to have the
  // right size: its `data` is int32_t.
  const Matrix* indices(const std::string& name, int cols, int rows, int limit);
  // Values that the family computes.
  const Matrix* constant(const std::vector<float>& values);
  const Matrix* ones(int size);
  // Reads a short tensor at once, for the family's own use.
  std::vector<float> read(const std::string& name, int size);
  // Adds a layer of routed experts, PREFIXffn_{gate,up,down}_exps, and returns its index. Asking for one again adds a
  // pass to it.
  int experts(const std::string& prefix, int block, int width, int hidden, int count, Activation activation);

  // What is asked for from now on belongs to this layer: see DensePiece::layer.
  void enter_layer(int layer);
  // Makes one piece of all that `ask` asks for. Giving a name again adds a use to its piece.
  DensePiece& group(DensePiece::Kind kind, const std::string& name, const std::function<void()>& ask);
  // For a matrix that an earlier layer asked for and handed on: says that the present one uses it too.
  void reuse(const Matrix* matrix);
  // The first layer whose weights the present one has asked for, which is itself unless the model loops.
  int earliest_layer() const { return earliest_layer_; }

  // Exempts the tensors whose names start with `prefix` from require_all_used().
  void ignore(std::string prefix) { ignored_.push_back(std::move(prefix)); }
  // Refuses a file with tensors that nobody asked for: to run without them would be to run another model.
  void require_all_used() const;

  std::span<const ExpertLayer> expert_layers() const { return expert_layers_; }
  std::span<const DensePiece> pieces() const { return pieces_; }
  // Of all pieces.
  size_t dense_bytes() const;
  // The number of weights in the layers' dense matrices, which is their multiply-adds for one token.
  uint64_t layer_weights() const { return layer_weights_; }
  // Of dense matrices that several layers asked for, as those of a loop do: the bytes that a step reads again.
  uint64_t reread_bytes() const { return reread_bytes_; }
  // The type in which most bytes of the layers' dense matrices are stored.
  DType usual_type() const;
  // The most columns of any matrix, the experts' included.
  int longest_row() const { return longest_row_; }

 private:
  friend class DenseMemory;

  struct Entry {
    ScaledMatrix matrix;
    const GgufTensor* tensor;  // the source of `picks`; null if the data comes from `compute`
    std::vector<RowRuns> picks;
    std::function<void(std::byte*)> compute;  // writes matrix.bytes() bytes on the host
    int piece = 0;
  };

  [[noreturn]] static void reject(const GgufTensor& tensor, std::string_view problem);
  static void require_whole_vectors(const GgufTensor& tensor);
  const GgufTensor* find_if_present(const std::string& name) const;
  const GgufTensor& find(const std::string& name) const;
  const GgufTensor& take(const std::string& name, std::vector<int64_t> shape);
  const GgufTensor& take_any_type(const std::string& name, std::vector<int64_t> shape);
  const ScaledMatrix* part_of_joined(const JoinedMatrix& joined, int cols, int rows);
  const GgufTensor* take_scales(const std::string& weight_name, int count);
  int piece_for(DensePiece::Kind kind);
  const ScaledMatrix* add(Entry entry, DensePiece::Kind kind = DensePiece::Kind::kFixed);
  const Matrix* add_for_all_layers(Entry entry);
  const ScaledMatrix* add_product(const GgufTensor& tensor, Entry entry, DensePiece::Kind kind);
  const Matrix* as_floats(const GgufTensor& tensor, int cols, int rows);
  ExpertLayer::Stack stack(const std::string& prefix, std::string_view part, int cols, int rows, int count);
  ExpertLayer::Stack split(const GgufTensor& fused, int half, int count);

  const ModelFiles& files_;
  std::deque<Entry> entries_;
  std::map<std::string, const Entry*> copies_;  // the entries that copy from the file, by what they copy
  std::vector<DensePiece> pieces_;
  std::map<std::string, int> groups_;  // pieces, by name
  std::map<int, int> fixed_pieces_;    // by layer
  std::optional<int> group_;           // the piece that is being filled
  int layer_ = DensePiece::kAllLayers;
  int earliest_layer_ = DensePiece::kAllLayers;
  std::vector<ExpertLayer> expert_layers_;
  std::unordered_set<const GgufTensor*> used_;
  std::map<const GgufTensor*, int> joined_rows_;  // of each joined matrix, the rows that layers have asked for
  std::vector<std::string> ignored_;
  std::deque<GgufTensor> parts_;  // each expert's gate and up, cut from fused tensors
  std::map<int, const Matrix*> ones_;
  uint64_t layer_weights_ = 0;
  uint64_t reread_bytes_ = 0;
  int longest_row_ = 0;
};

// The floats of an optional vector.
inline const float* floats(const Matrix* vector) {
  return vector == nullptr ? nullptr : reinterpret_cast<const float*>(vector->data);
}

}  // namespace moraine
