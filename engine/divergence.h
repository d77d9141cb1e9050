#pragma once

#include <cstdio>
#include <filesystem>
#include <memory>
#include <span>
#include <vector>

#include "engine/generation.h"

namespace moraine {

// How far one model's predictions of a text are from a reference's: the KL divergence, and how often the likeliest
// tokens agree. The two need not be loaded together, since the reference's distributions wait in a file that has no
// name.
//
// Only tokens of probability above e^-16 are kept, and the rest count as one. That can only lower the divergence, and
// by little unless the model likes what the reference rules out.
class Divergence {
 public:
  // The file is made in `folder`. Logits past `vocabulary` only pad a model's table.
  Divergence(const std::filesystem::path& folder, int vocabulary);

  // Call add_reference() for every position, then rewind(), and then compare() for the same positions. The first and
  // the last do not throw, so that the step thread can call them.
  void add_reference(std::span<const float> logits);
  // Throws if the file could not be written.
  void rewind();
  void compare(std::span<const float> logits);

  // In nats. Throws if the file could not be read.
  double mean() const;
  double top_agreement() const { return static_cast<double>(agreed_) / static_cast<double>(positions_); }

 private:
  struct Likely {
    TokenId token;
    float logit;
  };
  struct Head {
    uint64_t count;
    double normaliser;
  };

  void require_sound() const;

  std::filesystem::path folder_;
  size_t vocabulary_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file_;
  int error_ = 0;
  std::vector<Likely> likely_;
  double sum_ = 0;
  int64_t positions_ = 0;
  int64_t agreed_ = 0;
};

}  // namespace moraine
