#include "core/pinned_pages.h"

#include "core/clock.h"
#include "core/log.h"
#include "core/progress.h"
#include "core/units.h"

namespace moraine {

Pinning pin_with_progress(Backend& backend, std::span<std::byte> memory, std::string_view what) {
  const DeviceInfo before = backend.info();
  if (before.kind != DeviceKind::kCuda) return backend.pin(memory, {});
  const auto start = Clock::now();
  const LoadProgress progress("pinning", memory.size());
  Pinning pinning = backend.pin(memory, LoadProgress::advance);
  if (pinning.registration) {
    log::info("pinned {} of {} in {:.1f} s; free VRAM went from {} to {} MiB", format_bytes(memory.size()), what,
              seconds_since(start), before.free_bytes / kMiB, backend.info().free_bytes / kMiB);
  }
  return pinning;
}

PinnedPages::PinnedPages(Backend& backend, size_t bytes, std::string_view what) : pages_(allocate_pages(bytes)) {
  if (bytes == 0) return;
  const std::span memory(pages_.get(), bytes);
  pinning_ = what.empty() ? backend.pin(memory, {}) : pin_with_progress(backend, memory, what);
}

}  // namespace moraine
