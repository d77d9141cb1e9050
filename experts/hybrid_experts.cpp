#include "experts/hybrid_experts.h"

#include <algorithm>
#include <bit>

#include "core/clock.h"

namespace moraine {
namespace {

// The share of a decode step's time on PCIe that filling the cache may take. The rest is left for that step's own
// misses.
constexpr double kUploadShare = 0.5;

// Lent slots cost their bytes twice, so they stay below this share of all that a step streams.
constexpr double kMostBorrowed = 0.04;
// With this ExpertDispatch::fading, each row adds another power of two to an expert's heat, which therefore tells
// exactly which rows used the expert. A step that verifies drafts has too few rows for the sum to be rounded.
constexpr float kHeatNamesRows = 1;

std::vector<ExpertCache::Gpu> gpus_of(const ExpertPlacement& placement, const ExpertDevices& devices) {
  std::vector<ExpertCache::Gpu> gpus;
  gpus.reserve(placement.slots.size());
  for (const std::vector<int>& slots : placement.slots) {
    gpus.push_back({gpus.empty() ? &devices.backend : devices.further.at(gpus.size() - 1), slots});
  }
  return gpus;
}

bool may_miss(std::span<const ExpertLayer> layers, const ExpertPlacement& placement, int layer) {
  return placement.loans > 0 || placement.slots.front()[layer] < layers[layer].shape.count;
}

std::vector<int> visits_that_post(std::span<const ExpertLayer> layers, const ExpertPlacement& placement) {
  std::vector<int> posting;
  for (int visit = 0; const int layer : expert_visits(layers)) {
    if (may_miss(layers, placement, layer)) posting.push_back(visit);
    ++visit;
  }
  return posting;
}

// The mailbox carries the experts' inputs, which are narrower than the residual where they work on a latent.
MailboxServer::Sizes mailbox_sizes(const OpLimits& limits, int width) {
  return {limits.most_rows(), width, limits.experts_per_token};
}

// Two pieces, so that one crosses PCIe while the other is computed.
std::byte* take_staging(Carver& carver, uint64_t piece_bytes) { return carver.take<std::byte>(2 * piece_bytes); }

}  // namespace

HybridExperts::Exchange::Exchange(Carver& carver, std::span<const ExpertLayer> layers)
    : costs(carver.take<MissCosts>(1)), bytes(carver.used()) {
  const std::vector<int> visits = expert_visits(layers);
  reports = carver.take<DispatchReport>(visits.size());
  for (const int layer : visits) heat.push_back(carver.take<float>(layers[layer].shape.count));
  bytes = carver.used() - bytes;
}

HybridExperts::Tables::Tables(Carver& carver, std::span<const ExpertLayer> layers, uint64_t piece_bytes)
    : dispatched(carver.take<ExpertAddress>(Routes::kMaxExperts)), fetches(carver.take<int32_t>(Routes::kMaxExperts)) {
  for (const ExpertLayer& layer : layers) sources.push_back(carver.take<ExpertAddress>(layer.shape.count));
  staging = take_staging(carver, piece_bytes);
}

size_t HybridExperts::host_bytes(std::span<const ExpertLayer> layers) {
  Carver sizes;
  const Exchange exchange(sizes, layers);
  return sizes.used();
}

size_t HybridExperts::device_bytes(std::span<const ExpertLayer> layers, uint64_t piece_bytes) {
  Carver sizes;
  const Tables tables(sizes, layers, piece_bytes);
  return host_bytes(layers) + sizes.used();
}

RoutedExperts::LayerSums HybridExperts::sums_of(std::span<const ExpertLayer> layers) {
  return {.device = device_bytes(layers, 0) + ExpertCache::home_bytes(layers),
          .host = host_bytes(layers) + ExpertCache::home_bytes(layers) + ExpertStream::host_bytes(layers),
          .ring = ExpertSender::ring_bytes(layers),
          .visits = static_cast<int>(expert_visits(layers).size()),
          .width = layers.front().shape.width};
}

RoutedExperts::Scratch HybridExperts::scratch(const LayerSums& sums, const ExpertPlacement& placement,
                                              const OpLimits& limits, int threads) {
  const size_t gpus = placement.slots.size();
  if (sums.visits == 0) return {};
  Carver staging;
  take_staging(staging, placement.piece_bytes);
  Scratch scratch{.first_gpu = sums.device + staging.used(),
                  .further_gpu = gpus > 1 ? SecondaryGpus::device_bytes(limits) : 0,
                  .host = sums.host + MailboxServer::host_bytes(mailbox_sizes(limits, sums.width), sums.visits) +
                          (gpus - 1) * SecondaryGpus::host_bytes(limits)};
  if (placement.host) scratch.host += cpu::ExpertRunner::workspace_bytes(limits, threads);
  if (placement.host && placement.host != HostMode::kPinned) scratch.host += gpus * sums.ring;
  return scratch;
}

HybridExperts::HybridExperts(std::span<const ExpertLayer> layers, const ExpertPlacement& placement,
                             const ExpertDevices& devices, const OpLimits& limits, const std::filesystem::path& hot_set)
    : layers_(layers),
      visits_(expert_visits(layers)),
      backend_(devices.backend),
      recorder_(devices.recorder),
      placement_(placement),
      team_(devices.team),
      per_token_(limits.experts_per_token),
      cache_(layers, gpus_of(placement, devices), per_token_, hot_set, placement.fixed),
      loans_(cache_.offer_loans(placement.loans, placement.loan_bytes)),
      device_memory_(backend_.allocate(device_bytes(layers, placement.piece_bytes))),
      host_memory_(backend_.allocate_mapped(host_bytes(layers))),
      device_carver_(device_memory_.get()),
      host_carver_(host_memory_.get()),
      device_(device_carver_, layers),
      host_(host_carver_, layers),
      tables_(device_carver_, layers, placement.piece_bytes),
      stream_(layers, backend_, recorder_, tables_.staging, placement.piece_bytes),
      model_(placement.paces, layers.front(), false),
      handler_(layers, store_, placement.host.has_value(), cache_, devices, limits),
      server_(backend_, devices.team, mailbox_sizes(limits, layers.front().shape.width),
              visits_that_post(layers, placement), [this](int visit, Rows reply, Rows x, Routes routes) {
                handler_.answer(visits_[visit], reply, x, routes);
              }) {}

void HybridExperts::load(KeptCopy* kept) {
  if (placement_.host)
    store_.emplace(layers_, *placement_.host, backend_, placement_.host_cache, &team_.topology(), kept,
                   cache_.fixed_experts());
  cache_.fill(store_ ? &*store_ : nullptr);
  model_ = MissModel(placement_.paces, layers_.front(), is_pinned());
  for (int l = 0; l < std::ssize(layers_) && store_ && is_pinned(); ++l) {
    backend_.upload(tables_.sources[l], store_->pinned(l), sizeof(ExpertAddress) * layers_[l].shape.count);
  }
  backend_.synchronize();
}

void HybridExperts::start_learning(double link) {
  placement_.paces.link = link;
  model_ = MissModel(placement_.paces, layers_.front(), is_pinned());
  learning_ = true;
}

void HybridExperts::begin_step(const ExpertStep& step) {
  step_ = step;
  step_.end_visit = std::min(step.end_visit, static_cast<int>(visits_.size()));
  reached_ = step.decodes ? step_.end_visit : step.first_visit;
  started_ = Clock::now();
  counts_ = {.gpu_hits = std::vector<uint64_t>(placement_.slots.size())};
  borrows_ = false;
  stream_.reset();

  const bool adapts = learning_ && step.decodes && step.tokens > 0;
  const auto budget = static_cast<uint64_t>(kUploadShare * decode_seconds_ * model_.send_rate());
  cache_.begin_step(adapts ? std::optional(budget) : std::nullopt);
  is_whole_ = placement_.loans > 0 && cache_.is_whole();
  if (is_whole_) return;

  *host_.costs = model_.costs();
  if (is_pinned()) backend_.upload(device_.costs, host_.costs, sizeof(MissCosts));
  if (store_ && !step.decodes && !step.rehearses) plan_prefill();

  handler_.report_to(counts_, learning_ ? &model_ : nullptr);
  server_.begin(step.number, step.first_visit);
}

MissModel::Load HybridExperts::load_of(int visit) const {
  const int layer = visits_[visit];
  const auto absent = static_cast<int>(std::ranges::count(cache_.homes(layer), ExpertDispatch::kHost));
  return {layers_[layer], step_.tokens, per_token_, absent, step_.keys};
}

// Chooses between streaming a prefill step's misses and dispatching them layer by layer. Both use the staging memory,
// so one choice holds for all the layers that take the whole step. Returns how many experts each visit streams.
std::vector<int> HybridExperts::choose_stream() const {
  std::vector<int> counts(visits_.size());
  double dispatched = 0;
  double streamed = 0;
  for (int visit = step_.first_visit; visit < step_.end_visit && tokens_in(visit) == step_.tokens; ++visit) {
    // Attention takes the same time either way, and would drown the margin by which streaming has to win.
    MissModel::Load load = load_of(visit);
    load.keys = 0;
    const int capacity = stream_.capacity(visits_[visit]);
    if (load.absent == 0 || capacity == 0) continue;
    dispatched += model_.dispatched_seconds(load, is_pinned() ? 2 * capacity : 0);
    const MissModel::Stream best = model_.best_stream(load);
    streamed += best.seconds;
    counts[visit] = best.count;
  }
  if (!MissModel::is_clearly_faster(streamed, dispatched)) std::ranges::fill(counts, 0);
  return counts;
}

// Where the two staging buffers cannot take what PCIe brings during a layer's attention, the cache lends more.
void HybridExperts::borrow_buffers(std::span<const int> counts) {
  uint64_t ahead = 0;
  uint64_t streamed = 0;
  for (int visit = step_.first_visit; visit < step_.end_visit; ++visit) {
    if (counts[visit] > 0) ahead = std::max(ahead, model_.bytes_ahead(load_of(visit), counts[visit]));
    streamed += counts[visit] * layers_[visits_[visit]].expert_bytes();
  }
  const uint64_t piece = placement_.piece_bytes;
  if (ahead <= 2 * piece) return;
  const uint64_t wanted = std::min(round_up(ahead, piece), SideQueue::kMarks * piece) - 2 * piece;
  const std::span<std::byte> lent =
      cache_.lend(piece, wanted, static_cast<uint64_t>(kMostBorrowed * static_cast<double>(streamed)));
  stream_.extend(lent);
  borrows_ = !lent.empty();
}

void HybridExperts::plan_prefill() {
  std::vector<int> counts = choose_stream();
  if (is_pinned()) borrow_buffers(counts);
  if (borrows_) counts = choose_stream();
  const bool streams = std::ranges::max(counts) > 0;
  for (int visit = step_.first_visit; streams && visit < step_.end_visit && tokens_in(visit) == step_.tokens; ++visit) {
    stream_.add(visit, cache_.homes(visits_[visit]), counts[visit]);
  }
  if (host_mode() == HostMode::kCached) read_ahead(counts);
  if (streams) stream_.start(cache_.sender(), team_.size());
}

// The CPU gets the host's experts that follow the streamed ones.
void HybridExperts::read_ahead(std::span<const int> counts) {
  std::vector<ExpertId> uses;
  for (int visit = step_.first_visit; visit < step_.end_visit; ++visit) {
    const int layer = visits_[visit];
    if (!layers_[layer].is_nearly_all_used(per_token_, tokens_in(visit))) continue;
    const std::span<const int32_t> homes = cache_.homes(layer);
    for (int expert = 0, absent = 0; expert < std::ssize(homes); ++expert) {
      if (homes[expert] == ExpertDispatch::kHost && ++absent > counts[visit]) uses.push_back({layer, expert});
    }
  }
  store_.value().expect_copies(stream_.experts());
  store_.value().expect_uses(uses);
  team_.expect_disk_waits(!uses.empty());
}

void HybridExperts::enqueue(const Batch& batch, int visit, Rows out, Rows x, Routes routes,
                            const std::function<void()>& meanwhile) {
  const int layer = visits_[visit];
  reached_ = std::max(reached_, visit + 1);
  if (is_whole_) {
    backend_.run(ops::RunExperts{out, x, routes, cache_.slots(0).table(layer)});
    if (meanwhile) meanwhile();
    return;
  }
  ExpertTable table = layers_[layer].shape;
  table.scales = cache_.slots(0).table(layer).scales;
  table.biases = cache_.slots(0).table(layer).biases;
  table.addresses = tables_.dispatched;
  ExpertDispatch dispatch{.homes = cache_.device_homes(layer),
                          .count = table.count,
                          .cache = cache_.slots(0).slots(layer),
                          .fading = batch.is_tentative ? kHeatNamesRows
                                    : step_.decodes    ? 0
                                                       : CachePolicy::kFading,
                          .addresses = tables_.dispatched,
                          .fetches = tables_.fetches,
                          .heat = device_.heat[visit],
                          .report = device_.reports + visit};
  stream_.describe(visit, dispatch);
  const int cached = cache_.slots(0).table(layer).count;
  const bool posts = may_miss(layers_, placement_, layer) && !step_.rehearses;
  const bool fetches = posts && is_pinned() && dispatch.piece > 0;
  if (fetches) dispatch.costs = device_.costs;

  backend_.run(ops::DispatchExperts{dispatch, routes, x.count});
  if (posts) backend_.run(ops::PostMisses{batch, server_.mailbox(), visit, x, routes, table});
  // The fetch and the GPU's own experts are queued after the post, so they overlap the host's work.
  if (fetches) backend_.run(ops::FetchExperts{dispatch, tables_.sources[layer]});
  if (dispatch.streamed != nullptr) {
    stream_.run(visit, out, x, routes, table);
  } else if (fetches || cached > 0) {
    backend_.run(ops::RunExperts{out, x, routes, table});
  }
  if (meanwhile) meanwhile();
  if (!posts) return;
  server_.await_if_eager(visit, recorder_, layers_[layer].block);
  backend_.run(ops::AddReply{batch, server_.mailbox(), visit, out});
}

void HybridExperts::launched() {
  if (is_whole_) return;
  const size_t reported = cache_.adapts() ? host_.bytes : sizeof(DispatchReport) * visits_.size();
  backend_.download(host_.reports, device_.reports, reported);
  recorder_.count(kStepBytes, reported);
  if (borrows_) backend_.side().follow();
  const auto start = Clock::now();
  const uint64_t uploaded = cache_.bytes_to_send();
  recorder_.count(kLinkExpertBytes, uploaded);
  const auto send = [&] { counts_.uploads = cache_.send(); };
  uploaded > 0 ? recorder_.on_side(Span::kNoLayer, send) : send();
  // Unpinned uploads are copied or read on this thread, which may outlast the step. That time is left out of
  // decode_seconds_, or it would raise the next step's budget for uploads.
  if (!is_pinned()) started_ += Clock::now() - start;
}

ExpertCounts HybridExperts::end_step(bool succeeded) {
  if (is_whole_) {
    cache_.end_step(succeeded);
    for (int visit = step_.first_visit; visit < reached_; ++visit) {
      counts_.gpu_hits[0] += static_cast<uint64_t>(tokens_in(visit)) * per_token_;
    }
    return counts_;
  }
  const auto finish_stream = [&] {
    if (stream_.active()) backend_.side().synchronize();
  };
  const auto finish_store = [&] {
    if (!store_) return;
    team_.expect_disk_waits(false);
    store_->expect_nothing();
    store_->check_files();
  };
  const auto require_answers = [&] { server_.require_answers(step_.decodes && step_.tokens > 0, succeeded); };
  const std::exception_ptr failure =
      first_failure({[&] { server_.end(); }, finish_stream, finish_store, require_answers});
  cache_.end_step(succeeded && !failure);
  if (failure) std::rethrow_exception(failure);
  if (!succeeded) return {};

  for (int visit = step_.first_visit; visit < reached_; ++visit) record(visit);
  if (store_) counts_.disk_reads = disk_reads_.take(*store_, recorder_);
  if (learning_) learn();
  return counts_;
}

// The cache sees the rows that stand as the steps of plain decoding that they replace.
void HybridExperts::keep_rows(std::span<const int> kept) {
  if (!learning_ || !cache_.adapts() || is_whole_) return;
  std::vector<float> uses;
  for (int depth = 0; depth < std::ranges::max(kept); ++depth) {
    uint32_t rows = 0;
    for (int i = 0; i < std::ssize(kept); ++i) {
      if (depth < kept[i]) rows |= 1U << (i * step_.rows_per_sequence + depth);
    }
    for (int visit = 0; visit < std::ssize(visits_); ++visit) {
      uses.resize(layers_[visits_[visit]].shape.count);
      std::transform(host_.heat[visit], host_.heat[visit] + uses.size(), uses.begin(), [&](float heat) {
        const auto users = static_cast<uint32_t>(std::lround(std::ldexp(heat, step_.rows - 1)));
        return static_cast<float>(std::popcount(users & rows));
      });
      cache_.policy().observe_decode(visits_[visit], uses);
    }
  }
}

void HybridExperts::check_invariants() const {
  cache_.check_invariants();
  server_.check_invariants();
}

void HybridExperts::record(int visit) {
  const DispatchReport& report = host_.reports[visit];
  const int layer = visits_[visit];
  const int block = layers_[layer].block;
  counts_.gpu_hits[0] += report.hits;
  counts_.link += report.linked;
  if (report.fetches > 0) {
    recorder_.count(kLinkExpertBytes, report.fetches * layers_[layer].expert_bytes());
    recorder_.add_from_device({Activity::kFetch, true, block, static_cast<int64_t>(report.dispatched_at),
                               static_cast<int64_t>(report.fetched_at)});
  }
  if (const Mailbox::Slot* slot = server_.awaited(visit)) {
    recorder_.add_from_device({Activity::kAwaitHost, true, block, slot->waited_from, slot->waited_until});
  }
}

void HybridExperts::learn() {
  if (step_.decodes) decode_seconds_ = seconds_since(started_);
  model_.relax();
  for (int visit = step_.first_visit; visit < reached_; ++visit) {
    const int l = visits_[visit];
    if (const DispatchReport& report = host_.reports[visit]; report.fetches > 0) {
      model_.observe_fetch(report.fetches * layers_[l].expert_bytes(),
                           1e-9 * static_cast<double>(report.fetched_at - report.dispatched_at));
    }
    if (!cache_.adapts() || tokens_in(visit) == 0 || step_.rows_per_sequence > 1) continue;
    const std::span<const float> heat(host_.heat[visit], layers_[l].shape.count);
    step_.decodes ? cache_.policy().observe_decode(l, heat) : cache_.policy().observe_prompt(l, heat, tokens_in(visit));
  }
}

}  // namespace moraine
