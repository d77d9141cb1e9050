#include "experts/vram/expert_stream.h"

#include <algorithm>

#include "core/check.h"
#include "experts/vram/gpu_slots.h"

namespace moraine {

size_t ExpertStream::host_bytes(std::span<const ExpertLayer> layers) {
  return sizeof(ExpertAddress) * layers.front().shape.count * expert_visits(layers).size();
}

ExpertStream::ExpertStream(std::span<const ExpertLayer> layers, Backend& backend, Recorder& recorder,
                           std::byte* staging, uint64_t piece_bytes)
    : layers_(layers),
      visits_(expert_visits(layers)),
      backend_(backend),
      recorder_(recorder),
      piece_bytes_(piece_bytes),
      buffers_{staging, staging + piece_bytes},
      addresses_(backend.allocate_mapped(host_bytes(layers))) {
  for (const ExpertLayer& layer : layers) {
    MORAINE_CHECK(layer.shape.count == layers.front().shape.count, "layer {} has a count of its own", layer.block);
  }
}

int ExpertStream::capacity(int layer) const {
  return static_cast<int>(std::min<uint64_t>(piece_bytes_ / layers_[layer].expert_bytes(), layers_[layer].shape.count));
}

ExpertSlots ExpertStream::slots(size_t piece) const {
  return lay_out_slots(layers_[visits_[pieces_[piece].visit]], pieces_[piece].slots, buffers_[piece % buffers_.size()]);
}

ExpertAddress* ExpertStream::addresses(int visit) const {
  return reinterpret_cast<ExpertAddress*>(addresses_.get()) + static_cast<size_t>(visit) * layers_.front().shape.count;
}

void ExpertStream::reset() {
  pieces_.clear();
  buffers_.resize(2);
  sent_ = next_ = 0;
  leaves_some_ = false;
}

void ExpertStream::extend(std::span<std::byte> memory) {
  for (; memory.size() >= piece_bytes_ && buffers_.size() < SideQueue::kMarks; memory = memory.subspan(piece_bytes_)) {
    buffers_.push_back(memory.data());
  }
}

void ExpertStream::add(int visit, std::span<const int32_t> homes, int count) {
  leaves_some_ |= count < std::ranges::count(homes, ExpertDispatch::kHost);
  if (count == 0) return;
  std::fill_n(addresses(visit), homes.size(), ExpertAddress{});
  const int each = even_part(count, capacity(visits_[visit]));
  for (int expert = 0, taken = 0; taken < count; ++expert) {
    if (homes[expert] != ExpertDispatch::kHost) continue;
    if (taken % each == 0) pieces_.push_back({visit, each});
    pieces_.back().experts.push_back(expert);
    addresses(visit)[expert] = slots(pieces_.size() - 1).at(taken++ % each);
  }
}

std::vector<ExpertId> ExpertStream::experts() const {
  std::vector<ExpertId> all;
  for (const Piece& piece : pieces_) {
    for (const int expert : piece.experts) all.push_back({visits_[piece.visit], expert});
  }
  return all;
}

void ExpertStream::start(ExpertSender& sender, int threads) {
  sender_ = &sender;
  copiers_ = leaves_some_ ? 1 : threads;
  send_before(sender.is_direct() ? buffers_.size() : 1);
}

// Sends the pieces before number `end`, each with a mark that stands for its arrival.
void ExpertStream::send_before(size_t end) {
  for (; sent_ < std::min(end, pieces_.size()); ++sent_) {
    const Piece& piece = pieces_[sent_];
    const int index = visits_[piece.visit];
    const ExpertLayer& layer = layers_[index];
    recorder_.count(kLinkExpertBytes, piece.experts.size() * layer.expert_bytes());
    const auto send = [&] {
      recorder_.on_side(layer.block, [&] { sender_->send(index, piece.experts, slots(sent_), 0, copiers_); });
    };
    // Unless the experts are pinned this thread copies them, and the device runs out of work meanwhile.
    sender_->is_direct() ? send() : recorder_.on_device(sender_->feeding(), layer.block, send);
    backend_.side().mark(static_cast<int>(sent_ % buffers_.size()));
  }
}

void ExpertStream::describe(int visit, ExpertDispatch& dispatch) const {
  const int layer = visits_[visit];
  const bool is_over = next_ == pieces_.size();
  dispatch.streamed = !is_over && pieces_[next_].visit == visit ? addresses(visit) : nullptr;
  dispatch.piece = is_over ? capacity(layer) : 0;  // While pieces are arriving, there is no room to fetch into.
  for (int half = 0; half < 2; ++half) {
    dispatch.staging[half] = lay_out_slots(layers_[layer], dispatch.piece, buffers_[half]);
  }
}

// Each round runs the range of expert ids that ends with one piece's last, so cached experts are computed along the
// way. The order of the calls is what keeps the buffers safe: precede() makes the kernels wait for their piece, and
// follow() makes the piece that reuses their buffer wait for them. A sender that copies on this thread would hold it up
// until then, so it sends only the piece before that, which need not wait.
void ExpertStream::run(int visit, Rows out, Rows x, Routes routes, ExpertTable table) {
  const int experts = table.count;
  for (bool last = false; !last; table.first = table.count) {
    last = next_ + 1 == pieces_.size() || pieces_[next_ + 1].visit != visit;
    table.count = last ? experts : pieces_[next_].experts.back() + 1;
    const auto mark = static_cast<int>(next_ % buffers_.size());
    recorder_.on_device(Activity::kAwaitLink, layers_[visits_[visit]].block, [&] { backend_.side().precede(mark); });
    backend_.run(ops::RunExperts{out, x, routes, table});
    send_before(next_++ + buffers_.size());
    backend_.side().follow();
    if (sender_->is_direct()) send_before(next_ + buffers_.size());
  }
}

}  // namespace moraine
