#include "engine/models/stage.h"

#include "core/check.h"

namespace moraine {
namespace {

class AroundBranch final : public Stage {
 public:
  AroundBranch(ModelBuilder& model, BranchStage parts)
      : parts_(std::move(parts)), width_(model.shape.width), epsilon_(model.epsilon) {
    MORAINE_CHECK(parts_.norm != nullptr || !adds_directly(), "a branch would read the residual that it adds to");
    model.shape.experts_need_result |= parts_.branch->has_experts() && !adds_directly();
  }

  bool is_stateless() const override { return parts_.branch->is_stateless(); }
  bool has_experts() const override { return parts_.branch->has_experts(); }

  // A plain branch adds straight into the residual. With a post-norm or a junction, it adds into a zeroed buffer, which
  // then joins the residual.
  void run(const Step& step, Rows residual) const override {
    const Rows normed{step.memory.normed, residual.count, width_};
    const Rows result = adds_directly() ? residual : Rows{step.memory.result, residual.count, width_};
    for_each_chunk(step, [&](const StepPart& part) {
      const Rows own = part.of(residual);
      if (parts_.junction.read) parts_.junction.read(part, part.of(normed), own);
      if (parts_.norm != nullptr) {
        const Rows x = parts_.junction.read ? part.of(normed) : own;
        step.backend.run(ops::RmsNorm{part.of(normed), x, floats(parts_.norm), epsilon_});
      }
      if (!adds_directly()) clear_rows(step, part.of(result));
    });
    parts_.branch->run(step, result, parts_.junction.read || parts_.norm != nullptr ? normed : residual, parts_.scale);
    if (adds_directly()) return;
    for_each_chunk(step, [&](const StepPart& part) {
      if (parts_.junction.write) return parts_.junction.write(part, part.of(residual), part.of(result));
      step.backend.run(ops::RmsNorm{.out = part.of(residual),
                                    .x = part.of(result),
                                    .weight = floats(parts_.post_norm),
                                    .epsilon = epsilon_,
                                    .adds = true});
    });
  }

 private:
  bool adds_directly() const { return !parts_.junction.write && parts_.post_norm == nullptr; }

  BranchStage parts_;
  int width_;
  float epsilon_;
};

class ShortStage final : public Stage {
 public:
  explicit ShortStage(std::function<void(const Step&, Rows)> body) : body_(std::move(body)) {}

  bool is_stateless() const override { return true; }
  void run(const Step& step, Rows residual) const override { body_(step, residual); }

 private:
  std::function<void(const Step&, Rows)> body_;
};

}  // namespace

std::unique_ptr<Stage> make_stage(ModelBuilder& model, BranchStage parts) {
  return std::make_unique<AroundBranch>(model, std::move(parts));
}

std::unique_ptr<Stage> make_stage(std::function<void(const Step&, Rows residual)> run) {
  return std::make_unique<ShortStage>(std::move(run));
}

}  // namespace moraine
