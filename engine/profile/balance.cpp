#include "engine/profile/balance.h"

#include <algorithm>
#include <optional>

namespace moraine {
namespace {

// The spans that cover a moment.
struct Moment {
  std::array<int, kActivityNames.size()> open{};
  int stalls = 0;

  bool has(Activity activity) const { return open[static_cast<size_t>(activity)] > 0; }

  std::optional<Share> share(bool on_cpu) const {
    using enum Activity;
    const bool runs = has(kDevice) && stalls == 0;
    if (has(kCpuExperts)) return runs && !on_cpu ? kOverlapShare : kCpuExpertShare;
    if (has(kCpuAttention)) return runs ? kOverlapShare : kCpuDenseShare;
    if (runs && !on_cpu) return kGpuShare;
    if (has(kExpertDisk)) return kDiskExpertShare;
    if (has(kKvDisk)) return kDiskKvShare;
    if (has(kTable)) return kTableShare;
    if (on_cpu && (has(kDevice) || has(kKvCopy))) return kCpuDenseShare;
    if (has(kFetch) || has(kAwaitLink)) return kLinkExpertShare;
    if (has(kKvCopy)) return kLinkKvShare;
    if (has(kFurtherGpus)) return kFurtherGpuShare;
    if (has(kAwaitHost)) return kHandoffShare;
    if (has(kSchedule) || has(kLaunch) || has(kDeliver)) return kHostShare;
    return std::nullopt;
  }
};

}  // namespace

uint64_t Balance::link_bytes() const {
  return bytes[kLinkExpertBytes] + bytes[kInPlaceKvBytes] + bytes[kStagedKvBytes] + bytes[kStreamedKvBytes] +
         bytes[kLinkPagingBytes] + bytes[kStepBytes];
}

Balance& Balance::operator+=(const Balance& more) {
  steps += more.steps;
  tokens += more.tokens;
  wall += more.wall;
  attention += more.attention;
  attention_overlap += more.attention_overlap;
  std::ranges::transform(shares, more.shares, shares.begin(), std::plus<>());
  std::ranges::transform(bytes, more.bytes, bytes.begin(), std::plus<>());
  experts += more.experts;
  speculation += more.speculation;
  return *this;
}

// A sweep over the spans' ends in order of time. Between two neighbouring ends the set of open spans is constant, and
// Moment::share() gives that interval to one share, by a fixed order of precedence.
Balance Tally::operator()(const StepRecord& record, int64_t begin, int64_t end, std::span<Shares> layers) {
  edges_.clear();
  for (int i = 0; i < std::ssize(record.spans); ++i) {
    const int64_t from = std::max(record.spans[i].begin, begin);
    const int64_t to = std::min(record.spans[i].end, end);
    if (from < to) edges_.insert(edges_.end(), {{from, i, 1}, {to, i, -1}});
  }
  std::sort(edges_.begin(), edges_.end(), [](const Edge& a, const Edge& b) { return a.time < b.time; });

  Balance balance{.wall = 1e-9 * static_cast<double>(end - begin), .bytes = record.bytes};
  Shares& shares = balance.shares;
  Moment moment;
  int layer = Span::kNoLayer;
  for (int64_t last = begin; const auto& [time, index, change] : edges_) {
    if (const auto share = moment.share(link_ == 0)) {
      const double seconds = 1e-9 * static_cast<double>(time - last);
      shares[*share] += seconds;
      if (moment.has(Activity::kAttention) && (share == kGpuShare || share == kCpuDenseShare || share == kOverlapShare))
        balance.attention += seconds;
      if (moment.has(Activity::kCpuAttention) && share == kOverlapShare) balance.attention_overlap += seconds;
      if (moment.has(Activity::kLayer) && !layers.empty()) layers[layer][*share] += seconds;
    }
    last = time;
    const Span& span = record.spans[index];
    moment.open[static_cast<size_t>(span.activity)] += change;
    moment.stalls += span.stalls ? change : 0;
    if (span.activity == Activity::kLayer && change > 0) layer = span.layer;
  }
  if (link_ == 0) return balance;

  // No timestamp separates a step's own copies, or KV that is read in place, from the work around them. So each gets
  // the time that its bytes must have taken over PCIe.
  // Beside the CPU's attention it stays part of the overlap.
  const auto move = [&](Traffic traffic, Share from, Share to, double hidden = 0) {
    const double seconds = std::clamp(static_cast<double>(record.bytes[traffic]) / link_ - hidden, 0.0, shares[from]);
    shares[from] -= seconds;
    shares[to] += seconds;
    return seconds;
  };
  move(kStepBytes, kHostShare, kLinkStepShare);
  const double in_place = move(kInPlaceKvBytes, kGpuShare, kLinkKvShare, balance.attention_overlap);
  balance.attention -= std::min(balance.attention, in_place);
  for (Shares& within : layers) {
    const double seconds = std::min(within[kGpuShare], in_place / static_cast<double>(layers.size()));
    within[kGpuShare] -= seconds;
    within[kLinkKvShare] += seconds;
  }
  return balance;
}

}  // namespace moraine
