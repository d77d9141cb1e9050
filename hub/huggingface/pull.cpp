#include "hub/huggingface/pull.h"

#include <algorithm>
#include <functional>

#include "core/ascii.h"
#include "core/log.h"
#include "core/units.h"
#include "hub/huggingface/catalog.h"
#include "hub/huggingface/download.h"
#include "hub/import/importer.h"
#include "hub/imported_models.h"

namespace moraine::hub {
namespace {

namespace fs = std::filesystem;

using Found = std::optional<fs::path>;

bool is_config(const RepositoryFile& file) { return file.path == "config.json"; }
bool is_weights(const RepositoryFile& file) { return is_safetensors(file.path); }

class Pull {
 public:
  Pull(const Reference& reference, Refresh refresh, HeaderOnlyFiles* header_only, const HeaderCheck& check)
      : reference_(reference),
        refresh_(refresh),
        header_only_(header_only),
        check_(check),
        cache_(cache_root(), reference.repository) {}

  fs::path run() const {
    const std::string commit = cache_.commit_of(reference_.revision);
    if (refresh_ == Refresh::kNever && !commit.empty()) {
      if (const Found path = ready_in(commit, Match::kExact)) return *path;
    }
    if (is_offline()) {
      if (refresh_ == Refresh::kVerify) bad_input("the checksums are on the hub, and HF_HUB_OFFLINE is set");
      if (const Found path = best_in_cache(commit)) return *path;
      bad_input("{}{} is not in {}, and cannot be downloaded while HF_HUB_OFFLINE is set", reference_.repository,
                reference_.quant.empty() ? "" : " at " + quote(reference_.quant), quote(cache_.root().native()));
    }
    std::optional<Remote> remote;
    try {
      remote.emplace(reference_);
    } catch (const Unavailable& failure) {
      const Found path = refresh_ == Refresh::kVerify ? Found() : best_in_cache(commit);
      if (!path) fail(failure.fault(), "cannot download {}: {}", reference_.repository, failure.what());
      log::warning("using the cached {}, which may not be the newest: {}", reference_.repository, failure.what());
      return *path;
    }
    Catalog catalog(remote->files(), [&](const RepositoryFile& file) { return kind_on_hub(*remote, file); });
    const bool has_safetensors = std::ranges::any_of(remote->files(), is_weights);
    if (catalog.is_empty() || (has_safetensors && !catalog.has_model())) return from_safetensors(*remote);
    const Variant model = catalog.choose(reference_);
    return from_gguf(*remote, model, catalog.sidecar_for(model));
  }

 private:
  bool import_would_do(DType type) const {
    return reference_.quant.empty() || ascii::lower(reference_.quant) == ascii::lower(info(type).name);
  }

  [[noreturn]] void refuse_quant(std::string_view imported_at) const {
    bad_input("{} has no quant {}: it has only safetensors, which are imported at {}", reference_.repository,
              quote(reference_.quant), imported_at);
  }

  void require_quant(DType imported_at) const {
    if (!import_would_do(imported_at)) refuse_quant(quote(info(imported_at).name));
  }

  ImportedModel import_of(const std::string& commit) const { return {cache_.folder_name(), commit, reference_.name()}; }

  std::optional<GgufKind> kind_on_hub(Remote& remote, const RepositoryFile& file) const {
    std::vector<RepositoryFile> described{file};
    remote.describe(described);
    const fs::path stored = cache_.entry(remote.commit(), described.front()).stored();
    if (!stored.empty()) return kind_of_file(stored);
    try {
      HeaderOnlyFiles headers;
      return kind_of_file(headers.add(remote, described.front()));
    } catch (const Error& error) {
      if (error.fault() != Fault::kBadInput) throw;
      return std::nullopt;
    }
  }

  // A snapshot may hold only some of its commit's files, so a loose match in it may not be the hub's best. It is taken
  // only if the hub cannot be asked, and then `match` is kLoose.
  Found ready_in(const std::string& commit, Match match) const {
    const fs::path snapshot = cache_.snapshot(commit);
    Catalog catalog = Catalog::on_disk(snapshot, cache_.files_in(commit));
    const std::vector<Variant> best = catalog.matching(reference_.quant, match);
    catalog.forget_incomplete();
    const std::vector<Variant> found = catalog.matching(reference_.quant, match);
    if (found.size() == 1 || (found.size() > 1 && match == Match::kLoose)) {
      const Variant variant = catalog.choose(reference_);
      require_joined(variant, snapshot);
      if (!best.front().missing.empty()) {
        log::warning("passing over the cached {}, which lacks {}", quote(best.front().label()),
                     quote(best.front().missing));
      }
      return snapshot / variant.path;
    }
    if (const ImportedModel model = import_of(commit); model.exists() && import_would_do(model.type()))
      return model.make_from(snapshot);
    return std::nullopt;
  }

  // For when the hub cannot be asked. A download of anything else may have moved the branch past the model's commit.
  Found best_in_cache(const std::string& current) const {
    std::vector<std::string> commits;
    if (reference_.revision == Reference::kMain) commits = cache_.commits();
    if (!current.empty()) commits.insert(commits.begin(), current);
    for (const std::string& commit : commits) {
      if (Found path = ready_in(commit, Match::kLoose)) return path;
    }
    for (const std::string& commit : commits) {
      const fs::path folder = cache_.snapshot(commit);
      if (is_checkpoint(folder) && import_would_do(default_import_type(folder)))
        return import_of(commit).make_from(folder);
    }
    return std::nullopt;
  }

  std::vector<Cache::Entry> entries_for(Remote& remote, std::vector<RepositoryFile> files) const {
    remote.describe(files);
    std::vector<Cache::Entry> entries;
    entries.reserve(files.size());
    for (const RepositoryFile& file : files) entries.push_back(cache_.entry(remote.commit(), file));
    if (refresh_ == Refresh::kVerify) discard_damaged(entries);
    return entries;
  }

  SpaceNeed space_for(const std::vector<Cache::Entry>& entries) const {
    return {cache_.root(), bytes_to_download(entries), "set HF_HUB_CACHE"};
  }

  void announce(const std::vector<Cache::Entry>& entries, const std::string& kind) const {
    if (const uint64_t bytes = bytes_to_download(entries); bytes > 0) {
      log::info("downloading {} of {} ({}) to {}", format_bytes(bytes), reference_.repository, kind,
                quote(cache_.root().native()));
    }
    cache_.create();
  }

  void check_headers(Remote& remote, const std::vector<Cache::Entry>& entries) const {
    HeaderOnlyFiles headers;
    fs::path any_shard;
    try {
      for (const Cache::Entry& entry : entries) any_shard = headers.add(remote, entry.file);
    } catch (const Error& error) {
      if (error.fault() == Fault::kBadInput) throw;
      // Such as a temporary folder that cannot hold a sparse file of that size. The download may work all the same.
      return log::warning("{} cannot be checked before its download: {}", reference_.repository, error.what());
    }
    check_(any_shard);
    for (const Cache::Entry& entry : entries) keep_start(entry, headers.start_of(entry.file));
  }

  // The model runs without its sidecar, so a failure here is only a warning.
  void fetch_sidecar(Remote& remote, const std::optional<Variant>& sidecar, bool header_only) const {
    if (!sidecar) return;
    try {
      const std::vector<Cache::Entry> entries = entries_for(remote, sidecar->files);
      if (header_only) {
        for (const Cache::Entry& entry : entries) header_only_->add(remote, entry.file);
        return;
      }
      require_space({space_for(entries)});
      announce(entries, "its MTP sidecar");
      download(remote, entries);
    } catch (const Error& error) {
      log::warning("going on without the MTP sidecar {}: {}", quote(sidecar->path), error.what());
    }
  }

  fs::path from_gguf(Remote& remote, const Variant& variant, const std::optional<Variant>& sidecar) const {
    const std::vector<Cache::Entry> entries = entries_for(remote, variant.files);
    if (header_only_ != nullptr && bytes_to_download(entries) > 0) {
      log::info("reading only the headers of {} ({}); {} is not downloaded yet", reference_.repository,
                quote(variant.label()), format_bytes(bytes_to_download(entries)));
      fs::path any_shard;
      for (const Cache::Entry& entry : entries) any_shard = header_only_->add(remote, entry.file);
      fetch_sidecar(remote, sidecar, /*header_only=*/true);
      return any_shard;
    }
    // Another program has downloaded the parts, which joining them here would fetch again.
    const auto has_loose_parts = [&](const Cache::Entry& entry) {
      const auto is_cached = [&](const RepositoryFile& part) {
        return fs::exists(cache_.snapshot(remote.commit()) / part.path);
      };
      return entry.stored().empty() && std::ranges::all_of(entry.file.sources(), is_cached);
    };
    if (std::ranges::all_of(entries, has_loose_parts)) require_joined(variant, cache_.snapshot(remote.commit()));
    require_space({space_for(entries)});
    announce(entries, quote(variant.label()));
    if (check_ && bytes_to_download(entries) > 0) check_headers(remote, entries);
    download(remote, entries);
    if (header_only_ == nullptr) fetch_sidecar(remote, sidecar, /*header_only=*/false);
    // Last, so that an update which is cut short leaves the old model in use.
    cache_.set_commit(reference_.revision, remote.commit());
    return entries.front().link;
  }

  fs::path from_safetensors(Remote& remote) const {
    std::vector<RepositoryFile> files = remote.files();
    std::erase_if(files, [](const RepositoryFile& file) { return !is_needed_for_import(file.path); });
    if (std::ranges::none_of(files, is_config) || std::ranges::none_of(files, is_weights)) {
      bad_input("{} holds no GGUF model, and no safetensors with a config.json", reference_.repository);
    }
    if (!import_would_do(DType::kQ8_0) && !import_would_do(DType::kF16))
      refuse_quant("'Q8_0', or an encoder's at 'F16'");
    // Weights come last, so that a snapshot which has them all lacks no template or other optional file.
    std::ranges::partition(files, std::not_fn(is_weights));
    const std::vector<Cache::Entry> entries = entries_for(remote, files);
    const ImportedModel model = import_of(remote.commit());
    const fs::path folder = cache_.snapshot(remote.commit());
    if (model.exists()) require_quant(model.type());
    if (!model.exists() || refresh_ == Refresh::kVerify) {
      cache_.create();
      download(remote, {*std::ranges::find_if(entries, is_config, &Cache::Entry::file)});
      check_importable(folder / "config.json");
      require_quant(default_import_type(folder));
      if (header_only_ != nullptr && bytes_to_download(entries) > 0) {
        bad_input("{} has no GGUF header to read until its safetensors ({}) are imported: `moraine pull` it first",
                  reference_.repository, format_bytes(bytes_to_download(entries)));
      }
      uint64_t weights = 0;
      for (const Cache::Entry& entry : entries) weights += is_weights(entry.file) ? entry.file.size.value_or(0) : 0;
      require_space({space_for(entries), model.space_for(weights)});
      announce(entries, "safetensors");
      std::vector<Cache::Entry> small_files = entries;
      std::erase_if(small_files, [](const Cache::Entry& entry) { return is_weights(entry.file); });
      download(remote, small_files);
      check_text_importable(folder);
      download(remote, entries);
      // An import has no checksum, so the only way to vouch for it is to make it again.
      if (refresh_ == Refresh::kVerify) fs::remove(model.path());
    }
    model.make_from(folder);
    cache_.set_commit(reference_.revision, remote.commit());
    return model.path();
  }

  const Reference& reference_;
  Refresh refresh_;
  HeaderOnlyFiles* header_only_;
  const HeaderCheck& check_;
  Cache cache_;
};

}  // namespace

fs::path pull(const Reference& reference, Refresh refresh, HeaderOnlyFiles* header_only, const HeaderCheck& check) {
  return Pull(reference, refresh, header_only, check).run();
}

}  // namespace moraine::hub
