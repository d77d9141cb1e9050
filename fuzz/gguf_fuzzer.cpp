// A GGUF file's header. Its weights are supplied as a hole, and its tensors are reshaped to what its keys imply, so
// that a changed size reaches the planner and is not refused for the first tensor that disagrees.
#include <sys/mman.h>
#include <unistd.h>

#include <cmath>
#include <cstring>

#include "core/units.h"
#include "engine/model_facts.h"
#include "engine/model_text.h"
#include "engine/plan/plan.h"
#include "engine/sampling_defaults.h"
#include "fuzz/fuzzer.h"

namespace moraine::fuzz {
namespace {

constexpr uint64_t kHole = uint64_t{1} << 50;

// The same file each time, in memory.
std::filesystem::path file_with(std::string_view bytes, uint64_t size) {
  static const int file = memfd_create("fuzzed", 0);
  require(ftruncate(file, 0) == 0 && pwrite(file, bytes.data(), bytes.size(), 0) == std::ssize(bytes) &&
          ftruncate(file, static_cast<off_t>(size)) == 0);
  return fmt::format("/proc/self/fd/{}", file);
}

std::string_view between(std::string_view text, std::string_view before, char end) {
  const size_t start = text.find(before);
  return start == std::string_view::npos ? "" : Input(text.substr(start + before.size())).part(end);
}

// Gives a tensor the shape that `complaint` expects of it, if that is what it is about.
bool reshape(std::string& header, std::string_view complaint) {
  const std::string_view name = between(complaint, ": tensor '", '\'');
  std::vector<int64_t> shape;
  for (Input list(between(complaint, "], expected [", ']')); !list.empty();) {
    shape.push_back(std::atoll(std::string(list.part(',')).c_str()));
  }
  const uint64_t length = name.size();
  size_t at = header.rfind(std::string(reinterpret_cast<const char*>(&length), sizeof length).append(name));
  uint32_t dimensions = 0;
  if (shape.empty() || at == std::string::npos) return false;
  at += sizeof length + length;
  if (at + sizeof dimensions > header.size()) return false;
  std::memcpy(&dimensions, &header[at], sizeof dimensions);
  if (dimensions < shape.size() || dimensions > 4) return false;
  shape.resize(dimensions, 1);
  const size_t bytes = dimensions * sizeof(int64_t);
  header.replace(at + sizeof dimensions, bytes, reinterpret_cast<const char*>(shape.data()), bytes);
  return true;
}

void check_plan(const ModelOutline& model, const MachineFile& described) {
  const Config config;
  try {
    const Plan plan = make_plan(model, machine_from(described, config), config);
    require(plan.host.used() <= described.memory && plan.disk.used() <= described.disk_free);
    uint64_t dense = plan.host.dense;
    for (int place = 0; place < std::ssize(plan.gpus); ++place) {
      require(plan.gpus[place].used() <= described.gpus[plan.choice.number(place)].memory);
      dense += plan.gpus[place].dense;
    }
    require(dense == model.dense_bytes);
    require(plan.experts_in_vram() + plan.host.experts + plan.experts_on_disk >= model.expert_bytes());
    require(plan.kv.context >= 1 && plan.kv.context <= plan.kv.longest_context(plan.format));
    require(std::isfinite(plan.predicted.decode) && std::isfinite(plan.predicted.prefill), describe(plan).back());
  } catch (const DoesNotFit& refusal) {
    require(!refusal.reason().empty());
  }
}

void check_model(const ModelFile& model) {
  require(facts_of(model.files, model.model->shape()).parameters > 0);
  check_plan(outline_of(model), {.memory = kGiB});
  check_plan(outline_of(model), {.memory = 512 * kGiB, .gpus = {{24 * kGiB}}, .disk_free = 1024 * kGiB});
  check_plan(outline_of(model), {.memory = 4 * kGiB, .gpus = {{1200 * kMiB}, {1100 * kMiB}}});
  const ModelText text(model, {});
  sampling_defaults({}, model.files.metadata());
  for (const TokenId token : text.tokenizer().encode("Hello <s>", {.add_special = true, .parse_control = true})) {
    require(token < model.model->shape().vocabulary);
  }
}

}  // namespace

void try_input(Input input) {
  std::string header(input.rest());
  try {
    for (const GgufTensor& tensor : read_gguf(file_with(header, header.size())).tensors) {
      require(tensor.bytes == 0 || tensor.offset + tensor.bytes <= header.size());
    }
  } catch (const Error& error) {
    // Only a whole header gets the hole, in which a count of millions would be honoured, slowly.
    if (between(error.what(), "lies past the end of the file (", ')').empty()) throw;
  }
  for (int mended = 0;; ++mended) {
    try {
      return check_model(ModelFile(file_with(header, kHole)));
    } catch (const Error& error) {
      if (mended == 64 || !reshape(header, error.what())) throw;
    }
  }
}

}  // namespace moraine::fuzz
