#include "app/api/llama_settings.h"

#include <limits>

namespace moraine::api {

Json describe_generation_settings(const GenerationRequest& generation) {
  constexpr int kNoLimit = std::numeric_limits<int>::max();
  const Sampling& sampling = generation.sampling;
  const int limit = generation.max_tokens.value_or(kNoLimit);
  return {{"n_predict", limit == kNoLimit ? -1 : limit},
          {"seed", sampling.seed ? Json(*sampling.seed) : Json(-1)},
          {"temperature", sampling.temperature},
          {"top_k", sampling.top_k},
          {"top_p", sampling.top_p},
          {"min_p", sampling.min_p},
          {"typical_p", sampling.typical_p},
          {"top_n_sigma", sampling.top_n_sigma},
          {"xtc_probability", sampling.xtc.probability},
          {"xtc_threshold", sampling.xtc.threshold},
          {"mirostat", sampling.mirostat.version},
          {"mirostat_tau", sampling.mirostat.tau},
          {"mirostat_eta", sampling.mirostat.eta},
          {"repeat_penalty", sampling.repeat_penalty},
          {"repeat_last_n", sampling.repeat_window},
          {"presence_penalty", sampling.presence_penalty},
          {"frequency_penalty", sampling.frequency_penalty},
          {"dry_multiplier", sampling.dry.multiplier},
          {"dry_base", sampling.dry.base},
          {"dry_allowed_length", sampling.dry.allowed_length},
          {"dry_penalty_last_n", sampling.dry.window},
          {"dry_sequence_breakers", sampling.dry.breakers},
          {"stop", generation.stop},
          {"ignore_eos", generation.ignore_eos},
          {"n_probs", generation.top_logprobs.value_or(0)}};
}

}  // namespace moraine::api
