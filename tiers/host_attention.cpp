#include "tiers/host_attention.h"

#include <algorithm>
#include <numeric>

#include "core/check.h"

namespace moraine {
namespace {

constexpr int kMostRows = kMostDrafts + 1;

std::vector<int> shareable_reads(const BlockFormat& format) {
  std::vector<int> reads;
  for (int read = 0; read < std::ssize(format.reads()); ++read) {
    if (format.reads()[read].shareable_products > 0) reads.push_back(read);
  }
  return reads;
}

OpLimits cpu_limits(const OpLimits& limits) {
  return {.rows = kMostRows, .heads = limits.heads, .head_size = limits.head_size};
}

MailboxServer::Sizes mailbox_sizes(const OpLimits& limits) {
  return {.rows = kMostRows, .width = limits.heads * (limits.head_size + 1)};
}

}  // namespace

HostAttention::View::View(std::byte* memory, int stride)
    : carver(memory),
      positions(carver.take<int32_t>(kMostRows)),
      slots(carver.take<int32_t>(kMostRows)),
      blocks(carver.take<std::byte*>(stride)) {}

size_t HostAttention::device_bytes(const BlockFormat& format, const OpLimits& limits) {
  return View(nullptr, format.blocks_for(limits.context)).carver.used();
}

size_t HostAttention::host_bytes(const BlockFormat& format, const OpLimits& limits, int threads) {
  return 2 * device_bytes(format, limits) + cpu::Attender::workspace_bytes(cpu_limits(limits), threads) +
         MailboxServer::host_bytes(mailbox_sizes(limits), static_cast<int>(format.reads().size()));
}

HostAttention::HostAttention(const DeviceKv& memory, Recorder& recorder, Cpu cpu, const OpLimits& limits)
    : backend_(memory.backend()),
      format_(memory.format()),
      memory_(memory),
      recorder_(recorder),
      stride_(format_.blocks_for(limits.context)),
      device_memory_(backend_.allocate(device_bytes(format_, limits))),
      host_memory_(backend_.allocate_mapped(device_bytes(format_, limits))),
      device_(device_memory_.get(), stride_),
      host_(host_memory_.get(), stride_),
      attentions_(format_.reads().size()),
      attender_(cpu.team, cpu.kernels, cpu_limits(limits)),
      server_(backend_, cpu.team, mailbox_sizes(limits), shareable_reads(format_),
              [this](int read, Rows reply, Rows queries, Routes) {
                answer(read, queries.data, reply.data, queries.count);
              }) {}

int HostAttention::begin(const Decoder& decoder, uint32_t step) {
  const auto on_host = [](std::span<const Place> blocks) {
    return static_cast<int>(std::ranges::count(blocks, kHostTier, &Place::tier));
  };
  load_ = {.rows = decoder.tokens, .host_blocks = on_host(decoder.blocks)};
  load_.vram_blocks = static_cast<int>(decoder.blocks.size()) - load_.host_blocks;
  const int whole = on_host(decoder.blocks.first(decoder.first_position / format_.tokens()));
  if (!share_ || whole == 0) return 0;
  share_->relax();
  if (memory_.host_is_mapped()) {
    load_.cpu_blocks = share_->choose(load_, whole);
  } else if (format_.shareable_bytes() == format_.bytes_streamed() && whole == load_.host_blocks) {
    load_.cpu_blocks = whole;
  }
  if (!is_active()) return 0;

  cpu_blocks_.clear();
  std::byte** next = host_.blocks;
  for (const Place place : decoder.blocks) {
    const bool is_taken = place.tier == kHostTier && std::ssize(cpu_blocks_) < load_.cpu_blocks;
    (is_taken ? cpu_blocks_.emplace_back() : *next++) = memory_.address(place);
  }
  tokens_ = decoder.tokens;
  std::fill_n(host_.positions, decoder.rows, -1);
  std::iota(host_.positions, host_.positions + tokens_, decoder.first_position - load_.cpu_blocks * format_.tokens());
  backend_.upload(device_memory_.get(), host_memory_.get(), reinterpret_cast<std::byte*>(next) - host_memory_.get());
  server_.begin(step);
  return load_.cpu_blocks;
}

void HostAttention::attend(const Batch& batch, int read, const Attention& attention, bool merge) {
  MORAINE_CHECK(attention.selected == nullptr && attention.window == 0 && attention.distance_bias.data == nullptr,
                "read {} was declared shareable, and depends on its keys' positions", read);
  attentions_.at(read) = attention;
  backend_.run(ops::PostQueries{batch, server_.mailbox(), read, attention.q});
  Batch shifted = batch;
  shifted.positions = device_.positions;
  shifted.slots = device_.slots;
  backend_.run(
      ops::Attend{shifted, attention, {{device_.blocks, stride_}, 0, stride_ * attention.layout.block_tokens}, merge});
  server_.await_if_eager(read, recorder_, Span::kNoLayer);
  const Rows by_head{attention.out.data, batch.rows * attention.heads(), attention.layout.value_size()};
  backend_.run(ops::MergeReply{batch, server_.mailbox(), read, by_head, attention.log_sum});
}

// Runs on the mailbox thread. The queries stand just past the end of the CPU's blocks, so they see all of those.
void HostAttention::answer(int read, const float* queries, float* reply, int rows) {
  Attention attention = attentions_[read];
  attention.q.data = const_cast<float*>(queries);
  attention.out.data = reply;
  attention.log_sum = attention.out.row(rows);
  attention.sinks = nullptr;  // The GPU counts them.

  const auto blocks = static_cast<int>(cpu_blocks_.size());
  std::array<int32_t, kMostRows> positions{};
  positions.fill(-1);
  std::iota(positions.begin(), positions.begin() + tokens_, blocks * format_.tokens());
  const std::array<int32_t, kMostRows> slots{};
  const Batch batch{.rows = rows, .positions = positions.data(), .slots = slots.data(), .rows_per_sequence = rows};
  const KvRun run{{cpu_blocks_.data(), 0}, 0, blocks * attention.layout.block_tokens};
  recorder_.on_host(Activity::kCpuAttention, Span::kNoLayer, [&] { attender_.run(batch, attention, run, false); });
}

void HostAttention::end(bool succeeded) {
  if (!is_active()) return;
  const std::exception_ptr failure =
      first_failure({[&] { server_.end(); }, [&] { server_.require_answers(/*decoded=*/true, succeeded); }});
  if (succeeded && !failure) learn();
  load_ = {};
  if (failure) std::rethrow_exception(failure);
}

// The GPU's time is from each post until it starts to wait. In an eager step that includes the host's own wait.
void HostAttention::learn() {
  int64_t gpu_nanoseconds = 0;
  for (int read = 0; read < std::ssize(attentions_); ++read) {
    const Mailbox::Slot* slot = server_.awaited(read);
    if (slot == nullptr) continue;
    gpu_nanoseconds += slot->waited_from - slot->posted_at;
    recorder_.add_from_device({Activity::kAwaitHost, true, Span::kNoLayer, slot->waited_from, slot->waited_until});
  }
  share_.value().observe(load_, server_.host_waited() ? 0 : 1e-9 * static_cast<double>(gpu_nanoseconds),
                         server_.busy_seconds());
}

}  // namespace moraine
