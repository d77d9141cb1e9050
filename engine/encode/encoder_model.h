#pragma once

#include <filesystem>

#include "engine/models/builder.h"
#include "engine/models/rope.h"

// An *encoder* is a BERT: every token of an input sees all the others, so an input is never cut into chunks, and its
// keys and values are scratch that each layer overwrites. It gives an embedding or, if it is a *reranker*, a score for
// a pair of texts.
namespace moraine {

// Some whole inputs, side by side. All pointers are device memory.
struct EncoderStep {
  Backend& backend;
  Batch batch;
  Batch seeing_all;         // the same rows, each with its input's last position. See ops::Attend
  const TokenId* tokens;    // [rows]
  const TokenId* segments;  // [rows]: 1 in the second text of a pair, and otherwise 0
  BlockTable table;
  Rows states;     // the residual
  float* scratch;  // [rows][ModelShape::scratch_width]
};

class EncoderModel {
 public:
  static constexpr int kBlockTokens = 32;

  // nomic-bert `rotates` queries and keys and gates its feed-forward layers. bert has a table of positions and GELU.
  EncoderModel(ModelBuilder& model, bool rotates);

  // Of the shape, only the sizes and `pooling` apply.
  const ModelShape& shape() const { return shape_; }
  KvLayout layout() const {
    return {.block_tokens = kBlockTokens, .kv_heads = shape_.heads, .head_size = shape_.head_size};
  }
  bool ranks() const { return static_cast<bool>(classifier_); }

  void embed(const EncoderStep& step) const;
  void run_layer(const EncoderStep& step, int index) const;
  // A reranker's score for each of `first_rows`, which are `scores.count` on the device.
  void score(const EncoderStep& step, const int32_t* first_rows, Rows scores) const;

 private:
  struct Norm {
    const Matrix* weight = nullptr;
    const Matrix* bias = nullptr;
  };
  struct Layer {
    Linear q, k, v, out;
    Norm attention_norm;
    Linear gate, up, down;  // without a gate, the up projection stands in its place
    Norm output_norm;
  };

  static Layer read_layer(const LayerBuilder& layer, int hidden, bool is_gated);
  void read_classifier(Weights& weights);
  void normalise(const EncoderStep& step, const Norm& norm) const;

  ModelShape shape_;
  float epsilon_;
  Activation activation_;
  const ScaledMatrix* tokens_;
  const Matrix* positions_ = nullptr;
  const Matrix* segments_ = nullptr;
  RopeTable rope_;
  Norm embedding_norm_;
  std::vector<Layer> layers_;
  Linear pooler_;
  Linear classifier_;
  Temporaries<5> attention_;
  Temporaries<2> feed_forward_;
};

// Whether the file's architecture is an encoder's.
bool is_encoder(const Metadata& metadata);
bool is_encoder(const std::filesystem::path& path);

// As ModelFile, for an encoder.
struct EncoderFile {
  explicit EncoderFile(const std::filesystem::path& path);
  EncoderFile(const EncoderFile&) = delete;
  EncoderFile& operator=(const EncoderFile&) = delete;

  ModelFiles files;
  std::string architecture;
  Weights weights;
  std::unique_ptr<const EncoderModel> encoder;
};

}  // namespace moraine
