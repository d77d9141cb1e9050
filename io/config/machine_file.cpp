#include "io/config/machine_file.h"

#include <algorithm>

#include "core/ascii.h"
#include "core/error.h"
#include "io/config/config_units.h"
#include "io/config/toml_file.h"

namespace moraine {
namespace {

// One table of the file, all of whose keys are known.
class Section {
 public:
  Section(const std::filesystem::path& file, std::string prefix, const toml::node& node,
          std::initializer_list<std::string_view> keys)
      : file_(file), prefix_(std::move(prefix)), table_(node.as_table()) {
    if (table_ == nullptr) refuse(node, fmt::format("{} is not a section", prefix_.substr(0, prefix_.size() - 1)));
    for (const auto& [key, value] : *table_) {
      const std::string_view given = key.str();
      const auto nearest =
          std::ranges::min(keys, {}, [&](std::string_view name) { return edit_distance(given, name); });
      if (nearest == given) continue;
      refuse(value,
             fmt::format("unknown key {}; did you mean {}{}?", quote(prefix_ + std::string(given)), prefix_, nearest));
    }
  }

  bool has(std::string_view key) const { return table_->contains(key); }

  uint64_t size(std::string_view key) const {
    const toml::node* value = table_->get(key);
    if (value == nullptr) refuse(*table_, fmt::format("{}{} is missing", prefix_, key));
    const std::optional<Size> size = parse_size(as_amount(*value));
    if (!size || size->kind != Size::Kind::kBytes) expect(key, R"(a size, such as "80GiB")");
    return size->bytes;
  }

  std::optional<double> rate(std::string_view key) const {
    if (!has(key)) return std::nullopt;
    const std::optional<double> rate = parse_rate(as_amount(*table_->get(key)));
    if (!rate) expect(key, R"(a rate above zero, such as "25GB/s")");
    return rate;
  }

  int count(std::string_view key, int fallback) const {
    constexpr int kMost = 4096;
    const int64_t number = has(key) ? table_->get(key)->value_exact<int64_t>().value_or(0) : fallback;
    if (number < 1 || number > kMost) expect(key, fmt::format("a whole number from 1 to {}", kMost));
    return static_cast<int>(number);
  }

  bool flag(std::string_view key) const {
    const std::optional<bool> flag = has(key) ? table_->get(key)->value_exact<bool>() : false;
    if (!flag) expect(key, "true or false");
    return *flag;
  }

  // A number will do, as in `name = 4090`.
  std::string name(std::string_view key) const {
    constexpr size_t kLongest = 100;
    if (!has(key)) return {};
    const toml::node& value = *table_->get(key);
    const std::string text = value.is_integer() ? std::to_string(value.value_or(int64_t{0})) : value.value_or("");
    const bool is_plain = std::ranges::none_of(text, [](unsigned char c) { return c < ' ' || c == 0x7f; });
    if (ascii::trim(text).empty() || text.size() > kLongest || !is_plain) expect(key, R"(a name, such as "RTX 4090")");
    return std::string(ascii::trim(text));
  }

  std::string word(std::string_view key, std::initializer_list<std::string_view> words, std::string fallback) const {
    if (!has(key)) return fallback;
    std::string given = ascii::lower(table_->get(key)->value_or(""));
    if (std::ranges::count(words, given) == 0) expect(key, fmt::format("one of \"{}\"", fmt::join(words, "\", \"")));
    return given;
  }

  [[noreturn]] void refuse(std::string_view what) const { refuse(*table_, what); }

 private:
  [[noreturn]] void expect(std::string_view key, std::string_view expected) const {
    const toml::node& value = *table_->get(key);
    const std::string advice = has_ambiguous_comma(as_amount(value)) ? fmt::format("; {}", kCommaAdvice) : "";
    refuse(value, fmt::format("{}{} is not {}{}", prefix_, key, expected, advice));
  }

  [[noreturn]] void refuse(const toml::node& node, std::string_view what) const {
    bad_input("{} line {}: {}", quote(file_.native()), node.source().begin.line, what);
  }

  const std::filesystem::path& file_;
  std::string prefix_;
  const toml::table* table_;
};

}  // namespace

MachineFile read_machine_file(const std::filesystem::path& file) {
  const toml::table root = parse_toml_file(file);
  const Section checked(file, "", root, {"host", "gpu", "disk"});
  if (!root.contains("host")) bad_input("{}: host.memory is missing", quote(file.native()));

  MachineFile machine;
  const Section host(file, "host.", *root.get("host"), {"memory", "cores", "bandwidth", "isa", "unified"});
  machine.memory = host.size("memory");
  machine.cores = host.count("cores", machine.cores);
  machine.bandwidth = host.rate("bandwidth");
  machine.isa = host.word("isa", {"portable", "avx2", "avx512", "amx", "neon"}, machine.isa);
  machine.is_unified = host.flag("unified");

  const auto add_gpu = [&](const toml::node& node) {
    const Section gpu(file, "gpu.", node, {"memory", "link", "display", "bandwidth", "name"});
    if (machine.is_unified && !machine.gpus.empty()) gpu.refuse("with host.unified there can be only one GPU");
    std::optional<uint64_t> memory = machine.is_unified ? std::optional(machine.memory) : std::nullopt;
    if (gpu.has("memory") || (!memory && !gpu.has("name"))) memory = gpu.size("memory");
    machine.gpus.push_back({memory, gpu.rate("link"), gpu.flag("display"), gpu.rate("bandwidth"), gpu.name("name")});
  };
  if (const toml::array* gpus = root["gpu"].as_array()) {
    for (const toml::node& gpu : *gpus) add_gpu(gpu);
  } else if (const toml::node* lone = root.get("gpu")) {
    add_gpu(*lone);
  }
  if (machine.is_unified && machine.gpus.empty()) machine.gpus.push_back({machine.memory});

  if (const toml::node* node = root.get("disk")) {
    const Section disk(file, "disk.", *node, {"free", "bandwidth"});
    machine.disk_free = disk.size("free");
    machine.disk_bandwidth = disk.rate("bandwidth");
  }
  return machine;
}

}  // namespace moraine
