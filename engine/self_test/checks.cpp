// The checks of the ops that compute. Row counts are chosen to reach each of an op's kernels: one token, a few, and
// enough for the tensor cores.
#include "engine/self_test/checks.h"

#include <algorithm>
#include <numeric>

namespace moraine::self_test {
namespace {

// Trial's activations lose nothing to rounding, so the only error is from rounding weights and probabilities to f16, at
// 0.05% each.
constexpr double kTolerance = 0.01;
// Between an expert's products its activations are rounded to int8, which costs about 0.5%. So does a q8_0 cache.
constexpr double kInt8Tolerance = 0.04;

constexpr int kFew = 3, kMany = 17;
constexpr int kWidth = Bench::kLimits.width;
constexpr int kBlockTokens = 32;
// An activation that uses every term of the formula.
constexpr Activation kCappedActivation{.slope = 1.7F, .cubic = 0.07F, .limit = 16, .up_offset = 1};

// Up to kFew rows make a decode step, of sequences at different depths. More make a prefill step.
Batch step_of(Trial& trial, int rows, int depth) {
  if (rows > kFew) return trial.prompt_step(depth - rows, rows);
  std::vector<int32_t> positions(rows);
  for (int row = 0; row < rows; ++row) positions[row] = (depth - 1) >> row;
  return trial.decode_step(positions);
}

// One sequence's cache of random keys, which every slot shares.
KvRun random_cache(Trial& trial, const KvLayout& layout, int keys) {
  const int heads = layout.latent() ? 1 : 2 * layout.kv_heads;
  const std::vector<float> values = trial.floats(size_t{1} * keys * heads + layout.head_size);
  std::vector<std::byte*> blocks;
  for (int key = 0; key < keys; ++key) {
    if (key % kBlockTokens == 0) blocks.push_back(trial.take<std::byte>(layout.slice_bytes()));
    for (int head = 0; head < heads; ++head) {
      layout.write(trial.mirror_of(blocks.back()), head, key, &values[size_t{1} * key * heads + head]);
    }
  }
  return {{trial.put(blocks), 0}, 0, static_cast<int>(blocks.size()) * kBlockTokens};
}

void check_embed(Trial& trial, DType type) {
  const Matrix table = trial.matrix(type, 8, kWidth);
  const TokenId* tokens = trial.put<TokenId>({7, 0, 3});
  const Rows out = trial.compare(trial.rows(kFew, kWidth), kTolerance);
  trial.run([&] { trial.backend().run(ops::Embed{out, table, tokens, 2}); });
}

void check_project(Trial& trial, DType type) {
  constexpr int kOutputs = 40, kInputs = Bench::kLimits.input_cols;
  const Matrix weights = trial.matrix(type, kOutputs, kInputs);
  const float* bias = trial.rows(1, kOutputs).data;
  std::vector<std::pair<Rows, Projection>> products;
  for (const int rows : {1, kFew, kMostDrafts + 1, kMany}) {
    const Rows out = trial.compare(trial.rows(rows, kOutputs), kTolerance);
    products.emplace_back(trial.rows(rows, kInputs), Projection{out.data, weights, bias, 0.5F, true});
  }
  trial.run([&] {
    for (const auto& [x, projection] : products) trial.backend().run(ops::Project{x, {&projection, 1}});
  });
}

void check_project_heads(Trial& trial, DType type) {
  constexpr int kHeads = 2, kProducts = 16, kCopied = 32;
  const Matrix weights = trial.matrix(type, kHeads * kProducts, kWidth);
  std::vector<std::pair<Rows, Rows>> products;
  for (const int rows : {1, kMany}) {
    const Rows out = trial.compare(trial.rows(rows, kHeads * (kProducts + kCopied)), kTolerance);
    products.emplace_back(out, trial.rows(rows, kHeads * (kWidth + kCopied)));
  }
  trial.run([&] {
    for (const auto& [out, x] : products) trial.backend().run(ops::ProjectHeads{out, x, weights, kHeads});
  });
}

// Each token goes to both of two experts, which are the same matrices in different roles.
void check_experts(Trial& trial, DType type) {
  constexpr int kExperts = 2;
  const std::byte* first = trial.matrix(type, kWidth, kWidth).data;
  const std::byte* second = trial.matrix(type, kWidth, kWidth).data;
  ExpertTable table{trial.put<ExpertAddress>({{first, second, first}, {second, first, second}}),
                    kExperts,
                    kWidth,
                    kWidth,
                    type,
                    type,
                    type};
  table.activation = kCappedActivation;
  table.biases = trial.rows(kExperts, 3 * kWidth).data;
  // Near to one, so that neither expert drowns a fault in the other.
  table.scales = trial.put<float>({1.25F, 0.8F, 1.2F, 0.8F, 1.25F, 0.85F});
  std::vector<int32_t> experts(size_t{kMany} * kExperts);
  for (size_t i = 0; i < experts.size(); ++i) experts[i] = static_cast<int32_t>((i + i / kExperts) % kExperts);
  const Routes routes{trial.put(experts), trial.put(std::vector(experts.size(), 0.5F)), kExperts};
  std::vector<std::pair<Rows, Rows>> products;
  for (const int rows : {1, kMany}) {
    const Rows out = trial.compare(trial.rows(rows, kWidth), kInt8Tolerance);
    products.emplace_back(out, trial.rows(rows, kWidth));
  }
  trial.run([&] {
    for (const auto& [out, x] : products) trial.backend().run(ops::RunExperts{out, x, routes, table});
  });
}

// A decode step is deep enough for its keys to be split among thread blocks. The same queries attend to all keys, in
// two runs as when KV is spilled, and then to some: those of a window with a sink, and those of a list.
void check_attention(Trial& trial, const KvShape& shape, DType type, int rows, bool sparse) {
  constexpr int kGroup = 4, kRotated = 32, kListed = 8;
  const int depth = rows == 1 ? 288 : 56;
  const int size = shape.head_size;
  const KvLayout layout{kBlockTokens, std::min(shape.kv_heads, 2), size, 0,
                        type,         shape.latent_values,         1,    shape.narrow_values};
  const int heads = kGroup * layout.kv_heads;
  const double tolerance = layout.quantized() ? kInt8Tolerance : kTolerance;
  const KvRun run = random_cache(trial, layout, depth);
  const Batch batch = step_of(trial, rows, depth);
  const float* norm = trial.rows(1, size).data;
  const Qkv qkv{.q = trial.compare(trial.rows(rows, heads * size), kTolerance),
                .k = trial.rows(rows, layout.kv_heads * size),
                .v = trial.rows(rows, layout.kv_heads * layout.value_size()),
                .q_norm = norm,
                .k_norm = norm,
                .epsilon = 1e-6F,
                .rope = {.style = rows == 1 ? RopeStyle::kHalves : RopeStyle::kPairs,
                         .dims = std::min(kRotated, size),
                         .frequencies = trial.put(std::vector(kRotated / 2, 0.01F))},
                .temperature = {.scale = 0.1F, .length = 16}};
  const auto attention = [&] {
    return Attention{.out = trial.compare(trial.rows(rows, heads * layout.value_size()), tolerance),
                     .log_sum = trial.compare(trial.rows(rows, heads), tolerance).data,
                     .q = qkv.q,
                     .scale = 1 / std::sqrt(static_cast<float>(size)),
                     .layout = layout};
  };
  const Attention all = attention();
  std::vector<Attention> partial;
  if (layout.latent() || sparse) {
    std::vector<int32_t> keys(size_t{kListed} * rows);
    for (int i = 0; i < std::ssize(keys); ++i) keys[i] = i % kListed * 4 + i / kListed % 4;
    Attention& listed = partial.emplace_back(attention());
    listed.selected = trial.put(keys);
    listed.selected_count = kListed;
  }
  if (!layout.latent()) {
    Attention& windowed = partial.emplace_back(attention());
    windowed.window = 20;
    if (size <= Attention::kMaxBiasedHeadSize) windowed.distance_bias = trial.rows(rows, heads * kListed);
  }
  partial.back().sinks = trial.rows(1, heads).data;
  trial.run([&] {
    trial.backend().run(ops::RotateAndStore{batch, qkv, layout, run.table});
    trial.backend().run(ops::Attend{batch, all, {run.table, 0, kBlockTokens}});
    trial.backend().run(
        ops::Attend{.batch = batch, .attention = all, .run = {run.table, kBlockTokens, run.end}, .merge = true});
    for (const Attention& some : partial) trial.backend().run(ops::Attend{batch, some, run});
  });
}

void check_gather(Trial& trial) {
  const Rows x = trial.rows(kFew, kWidth);
  const int32_t* indices = trial.put<int32_t>({2, 0});
  const Rows out = trial.compare(trial.rows(2, kWidth), 0);
  trial.run([&] { trial.backend().run(ops::Gather{out, x, indices}); });
}

void check_gating(Trial& trial) {
  const Rows gate = trial.compare(trial.rows(kFew, kWidth), kTolerance);
  const Rows up = trial.rows(kFew, kWidth);
  trial.run([&] {
    trial.backend().run(ops::Activate{gate, up, kCappedActivation});
    trial.backend().run(ops::ApplyGates{gate, up});
  });
}

// Logits that are well apart, so that no rounding changes their order.
Rows shuffled_logits(Trial& trial, int rows, int width, float spacing) {
  std::vector<float> logits(size_t{1} * rows * width);
  for (int i = 0; i < std::ssize(logits); ++i) {
    logits[i] = spacing * static_cast<float>(i % width);
    std::swap(logits[i], logits[i - trial.random_below(i % width + 1)]);
  }
  return {trial.put(logits), rows, width};
}

void check_sample(Trial& trial) {
  constexpr int kRows = 7;
  const Rows logits = shuffled_logits(trial, kRows, Bench::kLimits.vocabulary, 0.125F);
  // A row is searched in parts, and the greedy draws find their best in the first and in the last.
  *trial.mirror_of(logits.row(0) + 1) = *trial.mirror_of(logits.row(2) - 1) = 1000;
  const Draw* draws = trial.put<Draw>({{},
                                       {},
                                       {.temperature = 2, .key = 1},
                                       {.temperature = 4, .top_k = 40, .key = 2},
                                       {.temperature = 40, .top_k = 3, .key = 5},
                                       {.temperature = 1, .top_p = 0.5F, .key = 3},
                                       {.temperature = 1, .min_p = 0.5F, .key = 4}});
  TokenId* tokens = trial.compare_exactly(trial.take<TokenId>(kRows), kRows);
  trial.run([&] { trial.backend().run(ops::Sample{tokens, logits, draws}); });
}

void check_adjust_logits(Trial& trial) {
  constexpr int kVocabulary = 200;
  auto* edits = trial.take_mapped<LogitEdit>(2);
  edits[0] = {3, 1.5F, 2};
  edits[1] = {kVocabulary - 1, 2, -1};
  auto* allowed = trial.take_mapped<uint64_t>(ceil_div(kVocabulary, 64));
  allowed[1] = uint64_t{1} << 40;
  const Adjustment* adjustments = trial.put<Adjustment>({{.edits = edits, .edit_count = 2}, {.allowed = allowed}});
  const Rows logits = trial.rows(2, kVocabulary);
  trial.compare({logits.data, 1, kVocabulary}, kTolerance);
  const Draw* greedy = trial.put(std::vector<Draw>(2));
  TokenId* tokens = trial.compare_exactly(trial.take<TokenId>(2), 2);
  trial.run([&] {
    trial.backend().run(ops::AdjustLogits{logits, adjustments});
    trial.backend().run(ops::Sample{tokens, logits, greedy});
  });
}

void check_likelihood(Trial& trial) {
  const Rows logits = shuffled_logits(trial, kFew, Bench::kLimits.vocabulary, 0.125F);
  for (int row = 0; row < kFew; ++row) trial.mirror_of(logits.row(row))[row] = Bench::kLimits.vocabulary / 8.0F;
  const TokenId* tokens = trial.put<TokenId>({0, 1, 2});
  float* out = trial.compare(trial.rows(1, kFew), kTolerance).data;
  trial.run([&] { trial.backend().run(ops::Likelihood{out, logits, tokens}); });
}

void check_route(Trial& trial, Scoring scoring) {
  constexpr int kPerToken = Bench::kLimits.experts_per_token, kRoutes = kFew * kPerToken;
  const Batch batch = step_of(trial, kFew, 8);
  const Rows logits = shuffled_logits(trial, kFew, Bench::kLimits.experts, 0.25F);
  const Routes routes{trial.compare_exactly(trial.take<int32_t>(kRoutes), kRoutes),
                      trial.compare(trial.rows(kFew, kPerToken), kTolerance).data, kPerToken};
  Router router{.scoring = scoring};
  if (scoring != Scoring::kSoftmax) {
    router = {.scale = 2, .scoring = scoring, .bias = trial.rows(1, logits.width).data, .groups = 4, .groups_used = 2};
  }
  trial.run([&] { trial.backend().run(ops::Route{batch, routes, logits, router}); });
}

// One routed expert is cached, and the two others are worth fetching from pinned memory.
void check_fetch(Trial& trial) {
  constexpr int kExperts = 4, kPiece = 1;
  constexpr size_t kBytes = sizeof(float) * kWidth;
  const auto slot = [&] {
    ExpertSlots slots{.bytes = {kBytes, kBytes, kBytes}};
    for (std::byte*& start : slots.starts)
      start = reinterpret_cast<std::byte*>(trial.compare(trial.rows(1, kWidth), 0).data);
    return slots;
  };
  std::vector<ExpertAddress> sources;
  for (int expert = 0; expert < kExperts; ++expert) {
    auto* values = trial.take_mapped<float>(3 * size_t{kWidth});
    std::ranges::copy(trial.floats(3 * size_t{kWidth}), values);
    const auto* gate = reinterpret_cast<const std::byte*>(values);
    sources.push_back({gate, gate + kBytes, gate + 2 * kBytes});
  }
  const ExpertAddress* pinned = trial.put(sources);
  const Routes routes{trial.put<int32_t>({3, 0, 3, 1}), nullptr, 2};
  const ExpertDispatch dispatch{
      .homes = trial.put<int32_t>({0, ExpertDispatch::kHost, ExpertDispatch::kHost, ExpertDispatch::kHost}),
      .count = kExperts,
      .cache = slot(),
      .staging = {slot(), slot()},
      .piece = kPiece,
      .costs = trial.put<MissCosts>({{.link = 0.1F, .cpu = 1}}),
      .addresses = trial.take<ExpertAddress>(kExperts),
      .fetches = trial.compare_exactly(trial.take<int32_t>(kExperts), size_t{2} * kPiece),
      .heat = trial.compare(trial.rows(1, kExperts), kTolerance).data,
      .report = trial.take<DispatchReport>(1)};
  trial.run([&] {
    trial.backend().run(ops::DispatchExperts{dispatch, routes, 2});
    trial.backend().run(ops::FetchExperts{dispatch, pinned});
  });
}

State random_state(Trial& trial, int floats) {
  return {trial.compare(trial.rows(kFew, floats), kTolerance).data, static_cast<size_t>(floats)};
}

History random_history(Trial& trial, int rows, int span) {
  return {trial.rows(rows, kWidth), random_state(trial, span * kWidth), span};
}

void check_convolve(Trial& trial, int rows) {
  constexpr int kTaps = 4;
  const Batch batch = step_of(trial, rows, 32);
  const Convolution convolution{trial.compare(trial.rows(rows, kWidth), kTolerance),
                                random_history(trial, rows, kTaps - 1), trial.rows(kWidth, kTaps).data};
  trial.run([&] { trial.backend().run(ops::Convolve{batch, convolution}); });
}

void check_remember(Trial& trial) {
  const Batch batch = step_of(trial, kFew, 32);
  const History history = random_history(trial, kFew, 3);
  trial.run([&] { trial.backend().run(ops::Remember{batch, history}); });
}

void check_compress(Trial& trial, int rows) {
  constexpr int kRatio = 4;
  const Batch batch = step_of(trial, rows, 32);
  const Compression compression{trial.compare(trial.rows(rows, kWidth), kTolerance),
                                random_history(trial, rows, kRatio), random_history(trial, rows, kRatio),
                                trial.rows(kRatio, kWidth).data, kRatio};
  trial.run([&] { trial.backend().run(ops::Compress{batch, compression}); });
}

void check_delta_rule(Trial& trial, int rows, bool by_key) {
  constexpr int kHeads = 2, kKeySize = 128, kValueSize = 32;
  const int alphas = by_key ? kHeads * kKeySize : kHeads;
  const Batch batch = step_of(trial, rows, 32);
  const DeltaRule rule{.out = trial.compare(trial.rows(rows, kHeads * kValueSize), kTolerance),
                       .qkv = trial.rows(rows, 2 * kKeySize + kHeads * kValueSize),
                       .alpha = trial.rows(rows, alphas),
                       .beta = trial.rows(rows, kHeads),
                       .rates = trial.put<float>({-0.5F, -0.125F}),
                       .alpha_bias = trial.rows(1, alphas).data,
                       .key_heads = 1,
                       .key_size = kKeySize,
                       .value_size = kValueSize,
                       .state = random_state(trial, kHeads * kKeySize * kValueSize),
                       .planar = by_key,
                       .log_decay_bound = by_key ? -5.0F : 0};
  trial.run([&] { trial.backend().run(ops::ApplyDeltaRule{batch, rule}); });
}

void check_select(Trial& trial, bool by_blocks) {
  constexpr int kHeads = Bench::kLimits.indexer_heads, kSize = 128, kKeys = 96, kKept = 8;
  const KvLayout layout{.block_tokens = kBlockTokens, .kv_heads = 1, .head_size = kSize, .latent_values = kSize};
  const KvRun run = random_cache(trial, layout, kKeys);
  const Batch batch = step_of(trial, 1, kKeys);
  const int kept = by_blocks ? kHeads * kKept : kKept;
  const IndexerTopK selection{.keys = trial.compare_exactly(trial.take<int32_t>(kept), kept),
                              .scores = trial.compare(trial.rows(1, kept), kTolerance).data,
                              .count = kKept,
                              .q = trial.rows(1, kHeads * kSize),
                              .weights = by_blocks ? Rows{} : trial.rows(1, kHeads),
                              .layout = layout,
                              .block = by_blocks ? 8 : 1,
                              .by_head = by_blocks};
  trial.run([&] { trial.backend().run(ops::SelectTopK{batch, selection, run}); });
}

void check_layer_norm(Trial& trial) {
  const ops::LayerNorm norm{trial.compare(trial.rows(kFew, kWidth), kTolerance), trial.rows(1, kWidth).data,
                            trial.rows(1, kWidth).data, 1e-6F};
  trial.run([&] { trial.backend().run(norm); });
}

void check_expand_pools(Trial& trial) {
  ops::ExpandPools expand{
      .batch = trial.decode_step({41}), .pools = trial.put<int32_t>({2, 7}), .count = 2, .ratio = 4, .with_tail = true};
  expand.tokens = trial.compare_exactly(trial.take<int32_t>(expand.listed()), expand.listed());
  trial.run([&] { trial.backend().run(expand); });
}

void check_hyper_connection(Trial& trial) {
  constexpr int kStreams = 4, kWeights = (2 + kStreams) * kStreams;
  const HyperResidual streams{trial.compare(trial.rows(kFew, kStreams * kWidth), kTolerance), kStreams,
                              trial.compare(trial.rows(kFew, kWeights), kTolerance)};
  const HyperMixer mixer{trial.rows(1, kWeights).data, trial.rows(1, 3).data, 1e-6F, 20};
  const Rows read = trial.compare(trial.rows(kFew, kWidth), kTolerance);
  trial.run([&] {
    trial.backend().run(ops::ReadHyperResidual{read, streams, mixer});
    trial.backend().run(ops::WriteHyperResidual{streams, read});
  });
}

void check_soft_cap(Trial& trial) {
  const Rows x = trial.compare(trial.rows(kFew, kWidth), kTolerance);
  trial.run([&] { trial.backend().run(ops::SoftCap{x, 1}); });
}

void check_add_scaled(Trial& trial) {
  const ops::AddScaled add{.out = trial.compare(trial.rows(kFew, kWidth), kTolerance),
                           .x = trial.rows(kFew, kWidth),
                           .width = kWidth / 2,
                           .out_first = 8,
                           .keep = 0.5F,
                           .scale = 2};
  trial.run([&] { trial.backend().run(add); });
}

// Each op gets inputs and results of its own, so that none hides another's fault.
void check_streams(Trial& trial) {
  constexpr int kStreams = 3, kAll = kStreams * kWidth;
  const auto result = [&](int width) { return trial.compare(trial.rows(kFew, width), kTolerance); };
  const Rows streams = trial.rows(kFew, kAll);
  const Rows x = trial.rows(kFew, kWidth);
  const float* weights = trial.rows(1, kAll).data;
  const std::vector<Op> all = {
      ops::ReadGatedStreams{result(kWidth), streams, trial.rows(kFew, kAll)},
      ops::AddToStreams{result(kAll), trial.rows(kFew, kStreams), x},
      ops::GateByMatch{result(kAll), streams, x, weights, weights, 1e-6F},
      ops::MixStreams{.out = result(kWidth), .streams = streams, .count = kStreams, .query = weights, .scale = 0.1F},
      ops::MixMessage{result(kWidth), x, trial.rows(kFew, kWidth), trial.rows(kFew, kWidth)},
      ops::ClipHeads{.batch = step_of(trial, kFew, 32),
                     .x = result(kWidth),
                     .size = 64,
                     .weights = weights,
                     .limit = 2,
                     .log_scale = 0.5F},
      ops::ScoreDistances{result(kWidth), trial.rows(kFew, 16), trial.rows(kWidth, 16).data}};
  trial.run([&] {
    for (const Op& op : all) trial.backend().run(op);
  });
}

}  // namespace

std::vector<Check> checks_for(const SelfTestScope& scope) {
  std::vector<Check> checks;
  const auto add = [&](bool wanted, std::string name, auto check, auto... arguments) {
    if (wanted) checks.push_back({std::move(name), [=](Trial& trial) { check(trial, arguments...); }});
  };
  const auto phase = [](int rows) { return rows > kFew ? "prefill" : "decode"; };

  for (const int rows : {1, Bench::kLimits.rows}) {
    add(true, fmt::format("rms_norm and the mailbox handoff in {}", phase(rows)),
        [rows](Trial& trial) { check_handoff(trial, step_of(trial, rows, rows)); });
  }
  for (const DType type : scope.weight_types) {
    const auto of_type = [&](const char* op) { return fmt::format("{} of {} weights", op, info(type).name); };
    add(true, of_type("embed"), check_embed, type);
    add(true, of_type("project"), check_project, type);
    add(scope.head_products, of_type("project_heads"), check_project_heads, type);
    add(scope.experts, of_type("run_experts"), check_experts, type);
  }
  for (const int rows : {1, kMany}) {
    for (const KvShape& shape : scope.kv_shapes) {
      add(true, fmt::format("attention with heads of {} in {}", shape.head_size, phase(rows)), check_attention, shape,
          scope.kv_type, rows, scope.selection);
    }
    add(scope.recurrence, fmt::format("convolve in {}", phase(rows)), check_convolve, rows);
    add(scope.recurrence, fmt::format("compress in {}", phase(rows)), check_compress, rows);
    add(scope.recurrence, fmt::format("delta_rule in {}", phase(rows)), check_delta_rule, rows, false);
    add(scope.recurrence, fmt::format("delta_rule by key in {}", phase(rows)), check_delta_rule, rows, true);
  }
  add(true, "gather", check_gather);
  add(true, "activate and apply_gates", check_gating);
  add(true, "soft cap", check_soft_cap);
  add(true, "add_scaled", check_add_scaled);
  add(true, "adjust_logits", check_adjust_logits);
  add(true, "stage_slices", check_stage_slices);
  add(true, "the merge of the CPU's attention", check_merge_reply);
  add(scope.head_products, "expand_latents", check_expand_latents, scope.kv_type);
  add(true, "sample", check_sample);
  add(true, "likelihood", check_likelihood);
  add(scope.recurrence, "remember", check_remember);
  for (const Scoring scoring : {Scoring::kSoftmax, Scoring::kSigmoid, Scoring::kRootSoftplus}) {
    add(scope.experts, "route", check_route, scoring);
  }
  add(scope.experts, "dispatch and fetch", check_fetch);
  add(scope.selection, "the indexer's top-k", check_select, false);
  add(scope.selection, "the indexer's top-k of blocks", check_select, true);
  add(scope.selection, "the indexer's layer norm", check_layer_norm);
  add(scope.selection, "the indexer's pools", check_expand_pools);
  add(scope.hyper_connections, "hyper-connections", check_hyper_connection);
  add(scope.hyper_connections, "the other ops of models with residual streams", check_streams);
  return checks;
}

std::vector<Check> tuned_checks_for(const SelfTestScope& scope, const DeviceInfo& device) {
  std::vector<Check> checks = device.fuses ? fusion_checks_for(scope) : std::vector<Check>{};
  for (const DType type : scope.weight_types) {
    if (!device.has_int8_products || !is_quantised(type)) continue;
    const auto name = [&](const char* op) { return fmt::format("{} of {} weights in int8", op, info(type).name); };
    checks.push_back({name("project"), [type](Trial& trial) { check_project(trial, type); }});
    if (scope.experts) checks.push_back({name("run_experts"), [type](Trial& trial) { check_experts(trial, type); }});
  }
  return checks;
}

}  // namespace moraine::self_test
