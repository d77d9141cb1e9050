#include "hub/import/tensor_map.h"

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <set>

#include "core/error.h"
#include "core/units.h"

namespace moraine {
namespace {

using Shape = std::vector<int64_t>;

bool same_weights(const Safetensor& a, const Safetensor& b) {
  if (a.type != b.type) return false;
  std::string left, right;
  for (uint64_t done = 0; done < a.bytes && left == right; done += kMiB) {
    left.resize(std::min(kMiB, a.bytes - done));
    right.resize(left.size());
    a.file->read(a.offset + done, std::as_writable_bytes(std::span(left)));
    b.file->read(b.offset + done, std::as_writable_bytes(std::span(right)));
  }
  return left == right;
}

// Keeps account of which of the checkpoint's tensors have found a place.
class Mapper {
 protected:
  Mapper(const SafetensorsFolder& checkpoint, DType matrix_type) : checkpoint_(checkpoint), matrix_type_(matrix_type) {}

  MappedTensor& add_whole(const std::string& name, const std::string& module, const Shape& shape, DType type) {
    return add_tensor(name + ".weight", module + ".weight", shape, type);
  }

  MappedTensor& add_tensor(const std::string& name, const std::string& source, const Shape& shape, DType type) {
    return add(name, shape, type, {{&take(source, shape), 0, shape.size() == 1 ? 1 : shape[0]}});
  }

  MappedTensor& add(const std::string& name, const Shape& shape, DType type, std::vector<MappedTensor::Rows> parts) {
    if (shape.back() % info(type).block_weights != 0) {
      type = parts.front().source->type;
      for (const MappedTensor::Rows& part : parts) {
        if (part.source->type != type) type = DType::kF32;
      }
    }
    return mapped_.emplace_back(MappedTensor{name, shape, type, std::move(parts)});
  }

  bool has(const std::string& name) const { return checkpoint_.tensors.contains(name); }

  // The first of these modules that has a weight or, for the error that follows, the first of all.
  std::string first_present(const std::vector<std::string>& modules) const {
    const auto found = std::ranges::find_if(modules, [&](const std::string& name) { return has(name + ".weight"); });
    return found == modules.end() ? modules.front() : *found;
  }

  const Safetensor& take(const std::string& name, const Shape& shape) {
    if (!has(name)) bad_input("{}: tensor {} is missing", quote(checkpoint_.path.native()), quote(name));
    const Safetensor& tensor = checkpoint_.tensors.at(name);
    if (tensor.shape != shape) {
      bad_input("{}: tensor {} has the shape [{}], but config.json makes it [{}]", quote(tensor.file->path().native()),
                quote(name), fmt::join(tensor.shape, ", "), fmt::join(shape, ", "));
    }
    taken_.insert(&tensor);
    return tensor;
  }

  std::vector<MappedTensor> finish(std::string_view model, const std::function<bool(std::string_view)>& is_unused) {
    for (const auto& [name, tensor] : checkpoint_.tensors) {
      if (taken_.contains(&tensor) || is_unused(name)) continue;
      bad_input("{}: tensor {} has no place in a {} model, and to drop it would make another model",
                quote(tensor.file->path().native()), quote(name), model);
    }
    return std::move(mapped_);
  }

  const SafetensorsFolder& checkpoint_;
  DType matrix_type_;

 private:
  std::set<const Safetensor*> taken_;
  std::vector<MappedTensor> mapped_;
};

class DecoderMapper : Mapper {
 public:
  DecoderMapper(const CheckpointConfig& config, const SafetensorsFolder& checkpoint, DType matrix_type)
      : Mapper(checkpoint, matrix_type), config_(config) {}

  std::vector<MappedTensor> run() && {
    add_ends();
    for (int64_t layer = 0; layer < config_.layers; ++layer) {
      const std::string to = fmt::format("blk.{}.", layer), from = fmt::format("model.layers.{}.", layer);
      add_attention(to, from);
      add_whole(to + "ffn_norm", from + "post_attention_layernorm", {config_.width}, DType::kF32);
      if (config_.experts > 0) {
        add_experts(to, from);
      } else {
        add_whole(to + "ffn_gate", from + "mlp.gate_proj", {config_.hidden, config_.width}, matrix_type_);
        add_whole(to + "ffn_up", from + "mlp.up_proj", {config_.hidden, config_.width}, matrix_type_);
        add_whole(to + "ffn_down", from + "mlp.down_proj", {config_.width, config_.hidden}, matrix_type_);
      }
    }
    // Old checkpoints hold RoPE's frequencies, which transformers too computes afresh.
    return finish(config_.family.model_type,
                  [](std::string_view name) { return name.ends_with(".rotary_emb.inv_freq"); });
  }

 private:
  void add_ends() {
    const std::string input = "model.embed_tokens", output = "lm_head";
    const Shape shape{config_.vocabulary, config_.width};
    const std::string embeddings = config_.tied ? first_present({input, output}) : input;
    add_whole("token_embd", embeddings, shape, matrix_type_);
    add_whole("output_norm", "model.norm", {config_.width}, DType::kF32);
    // A tied model may hold the matrix twice. If the two differ, transformers uses both.
    const bool shared = config_.tied && (!has(output + ".weight") || same_weights(take(embeddings + ".weight", shape),
                                                                                  take(output + ".weight", shape)));
    if (!shared) add_whole("output", output, shape, matrix_type_);
  }

  void add_attention(const std::string& to, const std::string& from) {
    const int64_t head = config_.head_size, queries = config_.heads * head, keys = config_.kv_heads * head;
    const int64_t interleaved = config_.family.qwen ? 0 : head;
    const std::string block = from + "self_attn.";
    add_whole(to + "attn_norm", from + "input_layernorm", {config_.width}, DType::kF32);
    add_whole(to + "attn_q", block + "q_proj", {queries, config_.width}, matrix_type_).interleaved_head = interleaved;
    add_whole(to + "attn_k", block + "k_proj", {keys, config_.width}, matrix_type_).interleaved_head = interleaved;
    add_whole(to + "attn_v", block + "v_proj", {keys, config_.width}, matrix_type_);
    add_whole(to + "attn_output", block + "o_proj", {config_.width, queries}, matrix_type_);
    if (!config_.family.qwen) return;
    add_whole(to + "attn_q_norm", block + "q_norm", {head}, DType::kF32);
    add_whole(to + "attn_k_norm", block + "k_norm", {head}, DType::kF32);
  }

  // The experts' names and layout depend on the family, and on the release of transformers that saved them.
  void add_experts(const std::string& to, const std::string& from) {
    const int64_t experts = config_.experts, hidden = config_.expert_hidden, width = config_.width;
    const std::string mlp = from + "mlp.", sparse = from + "block_sparse_moe.";
    const std::string router =
        first_present({mlp + "gate", sparse + "gate", sparse + "router", sparse + "router.layer"});
    add_whole(to + "ffn_gate_inp", router, {experts, width}, DType::kF32);

    const std::string block = router.starts_with(mlp) ? mlp : sparse;
    std::vector<MappedTensor::Rows> gate, up, down;
    if (const bool granite = has(block + "input_linear.weight"); granite || has(block + "experts.gate_up_proj")) {
      const Safetensor& both =
          take(block + (granite ? "input_linear.weight" : "experts.gate_up_proj"), {experts, 2 * hidden, width});
      for (int64_t expert = 0; expert < experts; ++expert) {
        gate.push_back({&both, 2 * expert * hidden, hidden});
        up.push_back({&both, (2 * expert + 1) * hidden, hidden});
      }
      const std::string name = block + (granite ? "output_linear.weight" : "experts.down_proj");
      down.push_back({&take(name, {experts, width, hidden}), 0, experts * width});
    } else {
      const bool numbered = has(block + "experts.0.w1.weight");
      for (int64_t expert = 0; expert < experts; ++expert) {
        const auto rows = [&](std::string_view part, const Shape& shape) {
          return MappedTensor::Rows{&take(fmt::format("{}experts.{}.{}.weight", block, expert, part), shape), 0,
                                    shape[0]};
        };
        gate.push_back(rows(numbered ? "w1" : "gate_proj", {hidden, width}));
        up.push_back(rows(numbered ? "w3" : "up_proj", {hidden, width}));
        down.push_back(rows(numbered ? "w2" : "down_proj", {width, hidden}));
      }
    }
    add(to + "ffn_gate_exps.weight", {experts, hidden, width}, matrix_type_, std::move(gate));
    add(to + "ffn_up_exps.weight", {experts, hidden, width}, matrix_type_, std::move(up));
    add(to + "ffn_down_exps.weight", {experts, width, hidden}, matrix_type_, std::move(down));
  }

  const CheckpointConfig& config_;
};

class EncoderMapper : Mapper {
 public:
  EncoderMapper(const EncoderConfig& config, const SafetensorsFolder& checkpoint, DType matrix_type)
      : Mapper(checkpoint, matrix_type), config_(config) {
    for (const char* body : {"bert.", "roberta.", "nomic_bert."}) {
      if (has(body + std::string("embeddings.word_embeddings.weight"))) body_ = body;
    }
  }

  std::vector<MappedTensor> run() && {
    add_embeddings();
    for (int64_t layer = 0; layer < config_.layers; ++layer) {
      const std::string to = fmt::format("blk.{}.", layer);
      if (config_.family == Family::kNomic) {
        add_nomic_layer(to, fmt::format("{}encoder.layers.{}.", body_, layer));
      } else {
        add_bert_layer(to, fmt::format("{}encoder.layer.{}.", body_, layer));
      }
    }
    if (config_.is_reranker()) add_classifier();
    // No embedding passes through the pooler, or through the heads that were used in training.
    return finish(config_.architecture(), [&](std::string_view name) {
      return name.starts_with(body_ + "pooler.") || name.starts_with("cls.predictions.") ||
             name.starts_with("cls.seq_relationship.") || name.starts_with("lm_head.");
    });
  }

 private:
  using Family = EncoderConfig::Family;

  void add_embeddings() {
    const std::string from = body_ + "embeddings.";
    const int64_t width = config_.width;
    add_whole("token_embd", from + "word_embeddings", {config_.vocabulary, width}, matrix_type_);
    add_whole("token_types", from + "token_type_embeddings", {config_.token_types, width}, DType::kF32);
    if (config_.family == Family::kNomic) return add_norm("token_embd_norm", body_ + "emb_ln");
    const int64_t first = config_.first_position, count = config_.context;
    const Safetensor& positions = take(from + "position_embeddings.weight", {first + count, width});
    add("position_embd.weight", {count, width}, DType::kF32, {{&positions, first, count}});
    add_norm("token_embd_norm", from + "LayerNorm");
  }

  void add_bert_layer(const std::string& to, const std::string& from) {
    const int64_t width = config_.width, hidden = config_.hidden;
    add_linear(to + "attn_q", from + "attention.self.query", {width, width});
    add_linear(to + "attn_k", from + "attention.self.key", {width, width});
    add_linear(to + "attn_v", from + "attention.self.value", {width, width});
    add_linear(to + "attn_output", from + "attention.output.dense", {width, width});
    add_norm(to + "attn_output_norm", from + "attention.output.LayerNorm");
    add_linear(to + "ffn_up", from + "intermediate.dense", {hidden, width});
    add_linear(to + "ffn_down", from + "output.dense", {width, hidden});
    add_norm(to + "layer_output_norm", from + "output.LayerNorm");
  }

  void add_nomic_layer(const std::string& to, const std::string& from) {
    const int64_t width = config_.width, hidden = config_.hidden;
    add_whole(to + "attn_qkv", from + "attn.Wqkv", {3 * width, width}, matrix_type_);
    add_whole(to + "attn_output", from + "attn.out_proj", {width, width}, matrix_type_);
    add_norm(to + "attn_output_norm", from + "norm1");
    add_whole(to + "ffn_up", from + "mlp.fc11", {hidden, width}, matrix_type_);
    add_whole(to + "ffn_gate", from + "mlp.fc12", {hidden, width}, matrix_type_);
    add_whole(to + "ffn_down", from + "mlp.fc2", {width, hidden}, matrix_type_);
    add_norm(to + "layer_output_norm", from + "norm2");
  }

  // The score is cls.output(tanh(cls(x))) in both families. llama.cpp's converter leaves BERT's `cls`, its pooler, out.
  void add_classifier() {
    const bool is_bert = config_.family == Family::kBert;
    add_linear("cls", is_bert ? body_ + "pooler.dense" : "classifier.dense", {config_.width, config_.width});
    add_linear("cls.output", is_bert ? "classifier" : "classifier.out_proj", {1, config_.width});
  }

  void add_linear(const std::string& name, const std::string& module, const Shape& shape) {
    add_whole(name, module, shape, matrix_type_);
    add_tensor(name + ".bias", module + ".bias", {shape[0]}, DType::kF32);
  }

  void add_norm(const std::string& name, const std::string& module) {
    const bool from_tensorflow = has(module + ".gamma");
    add_tensor(name + ".weight", module + (from_tensorflow ? ".gamma" : ".weight"), {config_.width}, DType::kF32);
    add_tensor(name + ".bias", module + (from_tensorflow ? ".beta" : ".bias"), {config_.width}, DType::kF32);
  }

  const EncoderConfig& config_;
  std::string body_;  // what the encoder's names start with in a checkpoint that has a head
};

}  // namespace

std::vector<MappedTensor> map_tensors(const CheckpointConfig& config, const SafetensorsFolder& checkpoint,
                                      DType matrix_type) {
  return DecoderMapper(config, checkpoint, matrix_type).run();
}

std::vector<MappedTensor> map_tensors(const EncoderConfig& config, const SafetensorsFolder& checkpoint,
                                      DType matrix_type) {
  return EncoderMapper(config, checkpoint, matrix_type).run();
}

}  // namespace moraine
