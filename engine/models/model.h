#pragma once

#include "core/backend.h"
#include "engine/models/host_table.h"
#include "engine/models/layer_run.h"
#include "tiers/format/block_format.h"

// A model as the engine sees it: a ModelShape for the planner, and a forward pass for the StepRunner.
//
// A *family* is one GGUF architecture (families/), put together from the layers in layers/. A *step* is one forward
// pass over a batch, and a *row* is one token of that batch. A layer is a list of *stages*. Most have two, whose
// *branches*, attention and feed-forward, add to the residual. *Dense* weights are all but the routed experts.
//
// A Model is built from the headers alone, and its forward pass changes nothing in it: activations, KV and experts come
// in the Step. Only the step thread runs it.
namespace moraine {

class HostWeights;
class Journal;
class KvView;
class Recorder;
class RoutedExperts;
struct ScaledMatrix;

// Which of a text's last hidden states make its embedding.
enum class Pooling { kLast, kMean, kFirst };

// What the planner and the step runner need to know of a model.
struct ModelShape {
  // The sizes of the sparse-attention indexer (ops::SelectTopK); all 0 if the model has none.
  struct Selecting {
    int ratio = 0;  // the fewest tokens that one compressed key stands for
    int count = 0;  // the indexer's top-k
    int heads = 0;
    int listed = 0;       // the most keys in a list that attention gets
    int lists = 1;        // for each token
    double products = 0;  // attention's multiply-adds for one query token and one listed key, in all layers
  };

  // What a multi-token prediction (MTP) block takes from the model that it drafts for, its *trunk*.
  struct FromTrunk {
    int width = 0;             // of the trunk's hidden state; 0 unless this is an MTP block
    bool is_residual = false;  // that state is the last residual, and not what the final norm makes of it
    size_t head_bytes = 0;     // of the trunk's output matrix, if the block has none of its own
  };

  // The forward pass as a list of *legs*, between which a prompt's pass may pause. A leg with routed experts takes all
  // of a pass's rows at once, and so does the last. The others take them a chunk at a time.
  struct Leg {
    bool is_whole = false;
    int first_visit = 0;  // it has the visits [first_visit, end_visit); see expert_visits()
    int end_visit = 0;
    int first_read = 0;  // and of `kv_reads`, [first_read, end_read)
    int end_read = 0;
  };

  int trained_context = 0;
  int vocabulary = 0;
  int width = 0;      // of the hidden state
  int heads = 0;      // of the layer that has most
  int head_size = 0;  // of the longest key
  int layers = 0;
  int experts = 0;  // routed ones, in a layer
  int experts_per_token = 0;
  int expert_hidden = 0;         // the intermediate size of one expert
  int streams = 0;               // of the residual, if it has several
  std::vector<KvShape> kv;       // the paged KV caches
  std::vector<KvRead> kv_reads;  // in a step's order
  StateShape state;              // sliding windows and recurrent state, which do not grow with the sequence
  std::vector<Leg> legs;
  std::vector<Boundary> boundaries;  // in order, from the model's start to its end
  Selecting selecting;
  FromTrunk from_trunk;
  HostTable table;
  std::vector<int> carried;    // the widths of the Carried buffers
  int longest_row = 0;         // of any matrix
  int head_inputs = 0;         // see OpLimits
  int scratch_width = 0;       // the floats for each token that the hungriest branch needs
  int pass_scratch_width = 0;  // of those, the ones that a leg with routed experts needs for all of its rows at once
  bool experts_need_result = false;  // such a leg uses Activations::result
  int journal_width = 0;             // the floats for each token that a Journal keeps
  double key_products = 0;         // attention's multiply-adds for one query token and one earlier token, in all layers
  size_t lookup_bytes = 0;         // of an untied embedding table, of which a token reads one row only
  bool ends_with_experts = false;  // the last layer has routed experts, which only a step's outputs use
  Pooling pooling = Pooling::kLast;
  int kv_revision = 1;  // of the way in which this file's keys and values are computed; see ModelBuilder::revise_kv

  LayerRun all_layers() const { return {boundaries.front(), boundaries.back()}; }
  int selected_width() const { return selecting.lists * selecting.listed; }
  int stream_weights_width() const { return (2 + streams) * streams; }
  int residual_width() const { return width * std::max(streams, 1); }
  // The floats for each token in the first `count` Carried buffers, each of which is padded to keep the next aligned.
  int carried_width(size_t count) const {
    int total = 0;
    for (size_t i = 0; i < count; ++i) total += round_up(carried[i], 64);
    return total;
  }
};

// Device memory for the values that pass between ops. Each buffer has room for the largest step.
struct Activations {
  float* residual;        // [rows][residual_width()]
  float* normed;          // [rows][width]: a branch's input, and at the end the last hidden states
  float* result;          // [rows][width]: a branch's result, where that is not added straight to the residual
  float* stream_weights;  // what a Junction's read leaves for its write
  float* scratch;         // see Temporaries
  float* carried;         // see Carried
  int32_t*
      selected;  // [rows][selecting.lists][selecting.listed]: the last indexer's choice, which later layers may reuse
  Routes routes;
  float* output_residual;  // [outputs][residual_width()]
  float* output_carried;
};

// An MTP block's second input: for each row, the hidden state of the token before it.
struct EarlierStates {
  Rows all;
  const int32_t* indices = nullptr;  // [batch.rows]: rows of `all`
  float* results = nullptr;          // [outputs.rows][all.width]: the block's own states, which its next drafts take
};

// One forward pass: any mix of sequences and token counts.
struct Step {
  Backend& backend;
  RoutedExperts& experts;
  KvView& kv;
  Recorder& recorder;
  const ModelShape& shape;
  Activations memory;
  Batch batch;
  const TokenId* tokens;                   // [batch.rows]
  std::span<std::byte* const> table_rows;  // for each HostTable::Lookup: every token's rows, side by side
  Batch outputs;                           // the rows whose next token is wanted; at least one, if only padding
  const TokenId* output_tokens;            // [outputs.rows]
  const int32_t* output_rows;              // [outputs.rows]; null when they are the whole batch
  float* logits;                           // [outputs.rows][vocabulary]; null when no output is real
  bool wants_hidden;                       // every row goes through the last layer, and ends in memory.normed
  Journal* journal = nullptr;              // if the batch is tentative
  EarlierStates earlier;                   // for an MTP block
  bool stores_only = false;                // an MTP block is only to store the rows' keys and values
  int chunk_rows = INT32_MAX;              // the most rows that any op but the routed experts' may get
  LayerRun layers;                         // those that this device runs
  HostWeights* host_weights = nullptr;     // if some of their dense weights are in RAM
  // A Step may stand for some rows of a larger one: see StepPart.
  int first_row = 0;
  int all_rows = batch.rows;

  // Goes on with the outputs alone.
  void keep_outputs() {
    batch = outputs;
    tokens = output_tokens;
    all_rows = outputs.rows;
  }
};

// Some consecutive rows of a prefill step, as a step of their own. All of its Activations but the scratch are those
// rows of the whole step's.
class StepPart : public Step {
 public:
  StepPart(const Step& whole, int first, int count);
  StepPart(const StepPart&) = delete;
  StepPart& operator=(const StepPart&) = delete;

  // Its rows of a buffer of the whole step.
  Rows of(Rows all) const { return {all.row(offset_), batch.rows, all.width}; }

 private:
  int offset_;
  std::vector<Segment> segments_;
};

// Calls `work` for each chunk of the step's rows in turn. Only a pass has more than one.
void for_each_chunk(const Step& step, const std::function<void(const StepPart&)>& work);

// The two matrices that have a row for each token of the vocabulary.
struct TokenTables {
  const ScaledMatrix* embeddings = nullptr;
  const ScaledMatrix* output = nullptr;
};

// A family's forward pass: straight-line calls to a back end. A decode step is captured once as a CUDA graph and then
// replayed, so forward() must branch on nothing that differs between steps of one StepShape.
class Model {
 public:
  virtual ~Model() = default;
  virtual const ModelShape& shape() const = 0;
  virtual TokenTables tables() const = 0;
  // Runs Step::layers. Unless they are the first, the step's residual, its Carried buffers and Activations::selected
  // come from the layers before.
  virtual void forward(const Step& step) const = 0;
  // One of ModelShape::legs, for a prefill step. All of them in order do what forward() does.
  virtual void run_leg(const Step& step, int leg) const = 0;
  // The LM head: writes [hidden.count][vocabulary] logits. `hidden` has passed the final norm, as the rows that a step
  // with `wants_hidden` leaves in memory.normed have.
  virtual void project_logits(Backend& backend, float* logits, Rows hidden) const = 0;
};

}  // namespace moraine
