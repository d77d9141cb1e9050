#include "engine/models/host_weights.h"

#include <numeric>

#include "core/check.h"
#include "cpu/cpu_backend.h"

namespace moraine {
namespace {

constexpr int kMostRowsInPlace = 8;

OpLimits cpu_limits(const ModelShape& shape, int rows) {
  return {.rows = rows, .sequences = rows, .input_cols = shape.longest_row, .width = shape.width};
}

size_t scratch_bytes(const ModelShape& shape, int rows) { return sizeof(float) * rows * shape.scratch_width; }

}  // namespace

size_t HostWeights::host_bytes(const ModelShape& shape, const Sizes& sizes, int threads) {
  if (!sizes.uses_cpu()) return 0;
  return cpu::workspace_bytes(cpu_limits(shape, sizes.cpu_rows), threads) + scratch_bytes(shape, sizes.cpu_rows) +
         MailboxServer::host_bytes({sizes.cpu_rows, shape.width}, sizes.feed_forwards);
}

HostWeights::HostWeights(Backend& backend, Recorder& recorder, cpu::Team& team, const cpu::Kernels& kernels,
                         const ModelShape& shape, const Sizes& sizes)
    : backend_(backend),
      recorder_(recorder),
      sizes_(sizes),
      staging_(backend.allocate(sizes.staging_bytes)),
      jobs_(sizes.feed_forwards) {
  if (!sizes.uses_cpu()) return;
  cpu_ = cpu::make_backend(team, kernels);
  cpu_->reserve(cpu_limits(shape, sizes.cpu_rows));
  cpu_->announce(Decoding::kAllRows);
  scratch_ = cpu_->allocate(scratch_bytes(shape, sizes.cpu_rows));
  std::vector<int> posts(sizes.feed_forwards);
  std::iota(posts.begin(), posts.end(), 0);
  server_ = std::make_unique<MailboxServer>(backend, team, MailboxServer::Sizes{sizes.cpu_rows, shape.width},
                                            std::move(posts),
                                            [this](int job, Rows reply, Rows x, Routes) { answer(job, reply, x); });
}

bool HostWeights::holds(const Matrix& matrix) const {
  return !std::less()(matrix.data, memory_.data()) && std::less()(matrix.data, memory_.data() + memory_.size());
}

void HostWeights::begin(uint32_t step, bool decodes, int rows) {
  decodes_ = decodes;
  posts_ = 0;
  uses_cpu_ = sizes_.uses_cpu() && decodes && rows <= sizes_.cpu_rows;
  if (uses_cpu_) server_->begin(step);
}

void HostWeights::run_on_cpu(const Batch& batch, Rows out, Rows x, uint64_t bytes, CpuWork work) {
  MORAINE_CHECK(posts_ < sizes_.feed_forwards, "the plan has only {} feed-forward layers in RAM", sizes_.feed_forwards);
  const int post = posts_++;
  jobs_[post] = {std::move(work), bytes};
  backend_.run(ops::PostQueries{batch, server_->mailbox(), post, x});
  server_->await_if_eager(post, recorder_, Span::kNoLayer);
  backend_.run(ops::AddReply{batch, server_->mailbox(), post, out});
}

// Runs on the mailbox thread.
void HostWeights::answer(int job, Rows reply, Rows x) {
  recorder_.count(kCpuExpertBytes, jobs_[job].bytes);
  recorder_.on_host(Activity::kCpuExperts, Span::kNoLayer,
                    [&] { jobs_[job].work(*cpu_, reinterpret_cast<float*>(scratch_.get()), reply, x); });
}

// The queue is in order, so one staging buffer serves every matrix in turn.
void HostWeights::project(Rows x, std::span<const Projection> projections) {
  const bool stages = !decodes_ && x.count > kMostRowsInPlace;
  std::vector<Projection> direct;
  for (Projection projection : projections) {
    if (!stages || !holds(projection.weights) || projection.weights.bytes() > sizes_.staging_bytes) {
      direct.push_back(projection);
      continue;
    }
    backend_.upload(staging_.get(), projection.weights.data, projection.weights.bytes());
    recorder_.count(kStepBytes, projection.weights.bytes());
    projection.weights.data = staging_.get();
    backend_.run(ops::Project{x, {&projection, 1}});
  }
  if (!direct.empty()) backend_.run(ops::Project{x, direct});
}

void HostWeights::end(bool succeeded) {
  if (!std::exchange(uses_cpu_, false)) return;
  const std::exception_ptr failure =
      first_failure({[&] { server_->end(); }, [&] { server_->require_answers(/*decoded=*/true, succeeded); }});
  if (failure) std::rethrow_exception(failure);
  for (int post = 0; post < sizes_.feed_forwards && succeeded; ++post) {
    if (const Mailbox::Slot* slot = server_->awaited(post)) {
      recorder_.add_from_device({Activity::kAwaitHost, true, Span::kNoLayer, slot->waited_from, slot->waited_until});
    }
  }
}

}  // namespace moraine
