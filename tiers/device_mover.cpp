#include "tiers/device_mover.h"

#include <utility>

#include "core/log.h"

namespace moraine {

DeviceMover::DeviceMover(const BlockFormat& format, const KvMemory& memory, DiskQueue& disk, Recorder& recorder)
    : format_(format),
      memory_(memory),
      disk_(disk),
      recorder_(recorder),
      bounce_(memory.devices().back().backend(), KvSizes::bounce_blocks(format) * format.bytes()) {
  for (int i = 0; i < KvSizes::bounce_blocks(format); ++i) free_bounces_.push_back(bounce_.data() + i * format.bytes());
}

DeviceMover::~DeviceMover() {
  while (disk_.busy()) disk_.poll(true);
}

void DeviceMover::start(Copy copy) {
  const Place from = copy.from;
  const Place to = copy.to;
  if (from.tier == kHostTier || to.tier == kHostTier) {
    const bool from_host = from.tier == kHostTier;
    return advance(Transfer{
        .copy = std::move(copy), .via = memory_.on_host(from_host ? from.slot : to.slot), .brought = from_host});
  }
  const auto place_in_line = to.tier == kDiskTier ? waiting_.end() : waiting_.begin();
  waiting_.insert(place_in_line, Transfer{.copy = std::move(copy), .bounces = true});
}

void DeviceMover::wipe(Place place) {
  if (place.tier == kHostTier) {
    std::memset(memory_.on_host(place.slot), 0, format_.bytes());
    return;
  }
  for (const DeviceKv& device : memory_.devices()) {
    try {
      device.each_run(place.slot, [&](size_t, std::byte* at, size_t bytes) { device.backend().clear(at, bytes); });
    } catch (const std::exception& error) {
      log::warning("a private KV block could not be wiped from the device: {}", error.what());
    }
  }
}

void DeviceMover::resize_vram(int slots) {
  for (const DeviceKv& device : memory_.devices()) device.resize(slots);
}

// Starts the transfer's next leg.
void DeviceMover::advance(Transfer transfer) {
  const Place place = transfer.brought ? transfer.copy.to : transfer.copy.from;
  if (place.tier == kDeviceTier) return for_device_.push_back(std::move(transfer));
  if (place.tier == kHostTier) {
    if (std::byte* to = memory_.on_host(place.slot); to != transfer.via) std::memcpy(to, transfer.via, format_.bytes());
    return after_leg(std::move(transfer), true);
  }
  const uint64_t ticket = disk_.ticket([this, transfer](bool ok) { after_leg(transfer, ok); });
  recorder_.count(transfer.brought ? kDiskSavingBytes : kDiskPagingBytes, format_.bytes());
  if (transfer.brought) {
    disk_.store().write(place.slot, transfer.copy.record, transfer.via, ticket);
  } else {
    disk_.store().read(place.slot, 0, format_.layers(), transfer.via, ticket);
  }
}

void DeviceMover::after_leg(Transfer transfer, bool ok) {
  if (ok && !std::exchange(transfer.brought, true)) return advance(std::move(transfer));
  if (transfer.bounces) free_bounces_.push_back(transfer.via);
  done_.push_back({transfer.copy.ticket, ok});
}

void DeviceMover::run_device_legs() {
  std::vector<Transfer> legs = std::exchange(for_device_, {});
  recorder_.count(kLinkPagingBytes, legs.size() * format_.bytes());
  const auto enqueue = [&] {
    for (const Transfer& leg : legs) {
      const int slot = leg.brought ? leg.copy.to.slot : leg.copy.from.slot;
      // No device writes the end of a state's last piece, and what the buffer held before must not be stored with it.
      if (!leg.brought) std::fill(leg.via + memory_.used_bytes(slot), leg.via + format_.bytes(), std::byte{});
      for (const DeviceKv& device : memory_.devices()) {
        device.each_run(slot, [&](size_t offset, std::byte* at, size_t bytes) {
          leg.brought ? device.backend().upload(at, leg.via + offset, bytes)
                      : device.backend().download(leg.via + offset, at, bytes);
        });
      }
    }
  };
  std::exception_ptr failure = first_failure({enqueue});
  for (const DeviceKv& device : memory_.devices()) {
    const std::exception_ptr late = first_failure({[&] { device.backend().synchronize(); }});
    if (!failure) failure = late;
  }
  for (Transfer& leg : legs) after_leg(std::move(leg), !failure);
  if (failure) std::rethrow_exception(failure);
}

std::vector<Mover::Completion> DeviceMover::poll(bool wait) {
  while (true) {
    for (; !waiting_.empty() && !free_bounces_.empty(); waiting_.pop_front(), free_bounces_.pop_back()) {
      waiting_.front().via = free_bounces_.back();
      advance(std::move(waiting_.front()));
    }
    const bool blocks = wait && done_.empty() && for_device_.empty();
    if (disk_.busy()) recorder_.on_host(Activity::kKvDisk, Span::kNoLayer, [&] { disk_.poll(blocks); });
    while (!for_device_.empty()) recorder_.on_host(Activity::kKvCopy, Span::kNoLayer, [&] { run_device_legs(); });
    if (!wait || !done_.empty() || (!disk_.busy() && waiting_.empty())) return std::exchange(done_, {});
  }
}

}  // namespace moraine
