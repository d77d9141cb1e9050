#include "engine/divergence.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cmath>

namespace moraine {
namespace {

constexpr double kLeastLogprob = -16;
constexpr double kLeastRest = 1e-12;  // below this, the rest's probability is rounding

double normaliser_of(std::span<const float> logits) {
  const double best = std::ranges::max(logits);
  double sum = 0;
  for (const float logit : logits) sum += std::exp(logit - best);
  return best + std::log(sum);
}

std::FILE* open_nameless(const std::filesystem::path& folder) {
  std::error_code ignored;
  std::filesystem::create_directories(folder, ignored);
  std::string name = folder / "perplexity-XXXXXX";
  const int descriptor = mkostemp(name.data(), O_CLOEXEC);
  if (descriptor < 0) return nullptr;
  unlink(name.c_str());
  return fdopen(descriptor, "w+b");
}

}  // namespace

Divergence::Divergence(const std::filesystem::path& folder, int vocabulary)
    : folder_(folder), vocabulary_(vocabulary), file_(open_nameless(folder), std::fclose), error_(file_ ? 0 : errno) {
  require_sound();
}

void Divergence::require_sound() const {
  if (error_ == 0) return;
  fail(Fault::kInternal, "cannot keep the reference's predictions in {}: {}", quote(folder_.native()),
       system_message(error_));
}

void Divergence::add_reference(std::span<const float> logits) {
  logits = logits.first(vocabulary_);
  const double normaliser = normaliser_of(logits);
  likely_.clear();
  for (TokenId token = 0; token < std::ssize(logits); ++token) {
    if (logits[token] - normaliser > kLeastLogprob) likely_.push_back({token, logits[token]});
  }
  const Head head{likely_.size(), normaliser};
  const bool is_written = std::fwrite(&head, sizeof head, 1, file_.get()) == 1 &&
                          std::fwrite(likely_.data(), sizeof(Likely), likely_.size(), file_.get()) == likely_.size();
  if (!is_written) error_ = errno;
}

void Divergence::rewind() {
  if (std::fseek(file_.get(), 0, SEEK_SET) != 0) error_ = errno;
  require_sound();
}

void Divergence::compare(std::span<const float> logits) {
  Head head{};
  if (error_ != 0 || std::fread(&head, sizeof head, 1, file_.get()) != 1) head.count = 0;
  likely_.resize(head.count);
  if (likely_.empty() || std::fread(likely_.data(), sizeof(Likely), likely_.size(), file_.get()) != likely_.size()) {
    error_ = EIO;
    return;
  }

  logits = logits.first(vocabulary_);
  const double normaliser = normaliser_of(logits);
  double reference_rest = 1, own_rest = 1;
  for (const auto& [token, logit] : likely_) {
    const double reference = logit - head.normaliser, own = logits[token] - normaliser;
    sum_ += std::exp(reference) * (reference - own);
    reference_rest -= std::exp(reference);
    own_rest -= std::exp(own);
  }
  if (reference_rest > kLeastRest) sum_ += reference_rest * std::log(reference_rest / std::max(own_rest, kLeastRest));
  agreed_ +=
      std::ranges::max(likely_, {}, &Likely::logit).token == std::ranges::max_element(logits) - logits.begin() ? 1 : 0;
  ++positions_;
}

double Divergence::mean() const {
  require_sound();
  return std::max(sum_, 0.0) / static_cast<double>(positions_);
}

}  // namespace moraine
