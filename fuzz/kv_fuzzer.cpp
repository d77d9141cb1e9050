// The KV disk tier's files, as a script: a header, records, notes and damage. Checksums and chained keys are mended, so
// that what they guard is reached. The files are listed, verified, opened, shrunk and served from.
#include <xxhash.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

#include "core/error.h"
#include "core/pages.h"
#include "fuzz/fuzzer.h"
#include "tests/support/paths.h"
#include "tiers/disk/disk_folder.h"
#include "tiers/disk/disk_format.h"
#include "tiers/disk/disk_inspect.h"
#include "tiers/kv_store.h"

namespace moraine::fuzz {
namespace {

using Tokens = std::vector<TokenId>;

constexpr BlockKey kRoot{7, 7};
constexpr int kBlockTokens = 4, kMostCells = 24, kContext = 2 * kMostCells * kBlockTokens;

std::string as_text(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

// Overwrites a few bytes, each time at a place below 2^16.
void poke(std::string& bytes, Input& input) {
  for (int count = input.pick(8); count > 0; --count) {
    const size_t high = input.pick(256), at = (high << 8 | input.pick(256)) % bytes.size();
    bytes[at] = static_cast<char>(input.pick(256));
  }
}

std::string mended_header(const disk::Header& header, Input& input) {
  constexpr size_t kChecksumAt = 8, kCheckedFrom = 16;
  std::string bytes = as_text(disk::encode(header));
  poke(bytes, input);
  const size_t length = std::min(bytes.size(), disk::header_length(std::as_bytes(std::span(bytes))));
  const uint64_t checksum = XXH3_64bits(&bytes[kCheckedFrom], length - kCheckedFrom);
  std::memcpy(&bytes[kChecksumAt], &checksum, sizeof checksum);
  return bytes;
}

// Appends records to `index`, and returns the sequences that they rightly stand for.
std::vector<Tokens> add_records(std::string& index, const disk::Header& header, Input& input) {
  static const std::vector<std::byte> zeros(1 << 16);
  const disk::Geometry& geometry = header.geometry;
  std::vector<BlockKey> keys = {kRoot};
  std::vector<Tokens> sequences = {{}};
  const int cells = geometry.block_bytes() <= zeros.size() && geometry.tokens <= 256 ? input.pick(kMostCells) : 0;
  for (int cell = 0; cell < cells; ++cell) {
    const int parent = input.pick(keys.size()), flaw = input.pick(16);
    disk::Entry entry{.record = {.parent = keys[parent]}, .stamp = static_cast<uint64_t>(input.pick(256) - 4)};
    BlockRecord& record = entry.record;
    record.tokens.resize(geometry.tokens - input.pick(geometry.tokens));
    for (TokenId& token : record.tokens) token = (input.pick(5) + 2) % 5 - 2;  // Negative ones name snapshots.
    record.key = flaw == 1 ? keys[input.pick(keys.size())] : chain(record.parent, record.tokens);
    entry.checksums = disk::slice_checksums(geometry, flaw == 2 ? kRoot : record.key, 0, geometry.layers(), &zeros[0]);
    const std::string bytes = as_text(disk::RecordCodec(header).encode(flaw == 3 ? cell + 1 : cell, entry));
    index += flaw == 4 ? std::string(bytes.size(), '\0') : bytes;

    const auto same = std::ranges::find(keys, record.key);
    Tokens sequence = sequences[same == keys.end() ? parent : same - keys.begin()];
    if (same == keys.end()) sequence.insert(sequence.end(), record.tokens.begin(), record.tokens.end());
    keys.push_back(record.key);
    sequences.push_back(std::move(sequence));
  }
  return sequences;
}

// Notes for the sound records of `index`, with any ends, even beyond their blocks' tokens.
std::string make_notes(const std::string& index, const disk::Header& header, Input& input) {
  const disk::Geometry& geometry = header.geometry;
  const disk::NotesCodec codec(header);
  std::string notes = as_text(codec.encode_reserve(input.pick(2 * kMostCells)));
  for (int cell = 0; geometry.record_offset(cell + 1) <= index.size(); ++cell) {
    const auto record = std::as_bytes(std::span(index)).subspan(geometry.record_offset(cell), geometry.record_bytes());
    const std::optional<disk::Entry> entry = disk::RecordCodec(header).decode(cell, record);
    const PromptEnds ends{.offsets = {1 + input.pick(geometry.tokens)}, .complete = input.pick(2) == 0};
    notes += as_text(codec.encode_ends(entry ? entry->record.key : kRoot, ends));
  }
  poke(notes, input);
  notes.resize(notes.size() - input.pick(disk::NotesCodec::kReserveBytes));
  return notes;
}

class InstantMover final : public Mover {
 public:
  void start(Copy copy) override { done_.push_back({copy.ticket, true}); }
  std::vector<Completion> poll(bool /*wait*/) override { return std::exchange(done_, {}); }
  void wipe(Place /*place*/) override {}
  void resize_vram(int /*slots*/) override {}
  void erase(int /*disk_slot*/) override {}
  void touch(int /*disk_slot*/) override {}
  void set_ends(int /*disk_slot*/, const PromptEnds& /*ends*/) override {}
  bool take_disk_loss() override { return false; }
  bool holds(int /*disk_slot*/) const override { return true; }

 private:
  std::vector<Completion> done_;
};

// Runs each sequence, and a token more. No more of it may be found than something stored has in common with it.
void serve(const BlockFormat& format, int slots, const std::vector<DiskStore::Stored>& stored,
           std::vector<Tokens> known) {
  InstantMover mover;
  KvStore store(format, {0, 2 * kMostCells, slots, 1, kContext, 16}, kRoot, mover, stored);
  for (size_t i = 0, count = known.size(); i < count; ++i) {
    Tokens prompt = known[i];
    std::erase_if(prompt, [](TokenId token) { return token < 0; });
    if (prompt.size() >= kContext - 1) continue;  // A damaged header can claim longer blocks.
    prompt.push_back(1);
    store.open(0, store.admit(prompt, {}));
    while (store.cached(0) < std::ssize(prompt)) {
      if (const int rows = std::min(16, store.prepare(0, prompt)); rows > 0) {
        store.reserve(0, rows);
        store.commit(0, prompt, rows);
      }
      store.pump(false);
    }
    const ByTier<int> found = store.found(0);
    require(std::ranges::any_of(known, [&](const Tokens& old) {
      return std::ranges::mismatch(prompt, old).in1 - prompt.begin() >= std::reduce(found.begin(), found.end());
    }));
    store.close(0, prompt);
    known.push_back(std::move(prompt));
  }
}

}  // namespace

void try_input(Input input) {
  const BlockFormat format(std::vector<KvShape>(2, {1, 8}), DType::kF16, kBlockTokens,
                           {.floats = size_t{1500} * input.pick(3)});
  const int slots = 1 + input.pick(kMostCells);
  const disk::Header own{kRoot, disk::Geometry::of(format), "Fuzzed"};
  const std::string start = mended_header(own, input);
  const std::span start_bytes = std::as_bytes(std::span(start));
  const disk::Header header = disk::decode_header(start_bytes).value_or(own);
  std::string index = start;
  const std::vector<Tokens> sequences = add_records(index, header, input);
  poke(index, input);
  index.resize(index.size() - input.pick(256));

  const test::TempDir folder("/dev/shm");
  folder.write(disk::file_name(header.id(), disk::Part::kIndex), index);
  const size_t cells = sequences.size() - 1 - input.pick(sequences.size());
  std::filesystem::resize_file(folder.write(disk::file_name(header.id(), disk::Part::kBlocks), start),
                               header.geometry.block_offset(static_cast<int>(cells)));
  if (input.pick(2) == 1)
    folder.write(disk::file_name(header.id(), disk::Part::kNotes), make_notes(index, header, input));
  if (disk::header_version(start_bytes) > disk::kVersion) return;  // A newer release's files are refused.

  const disk::ModelSummary listed = disk::list_folder(folder.path()).models.at(0);
  const disk::ModelSummary verified = disk::verify_folder(folder.path(), "threads").models.at(0);
  require(listed.blocks == verified.blocks && listed.damaged_blocks <= verified.damaged_blocks);

  const DiskStore::Options options{folder.path(), DiskStore::capacity_for(slots, format), "threads", kRoot, "Fuzzed"};
  std::vector<DiskStore::Stored> stored;
  {
    DiskStore store(options, format);
    stored = store.take_inventory();
    const Buffer block = allocate_pages(format.bytes());
    store.write(slots - 1, {chain(kRoot, Tokens{9}), kRoot, {9}}, block.get(), 0);
    require(store.poll(true).at(0).ok);
    store.read(slots - 1, 0, format.layers(), block.get(), 0);
    require(store.poll(true).at(0).ok);
  }
  uint64_t bytes = 0;
  for (const disk::ModelSummary& model : disk::list_folder(folder.path()).models) bytes += model.bytes;
  require(bytes <= options.capacity);
  serve(format, slots, stored, sequences);
}

}  // namespace moraine::fuzz
