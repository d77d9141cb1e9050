#pragma once

#include "core/estimate.h"
#include "core/ops/expert_dispatch.h"
#include "experts/expert_layer.h"

namespace moraine {

// The speeds that the plan expects of the machine.
struct ExpertPaces {
  double link = 1;             // PCIe's bytes a second
  double cpu_bytes = 1;        // bytes of weights that the CPU reads in a second
  double cpu_products = 1;     // the CPU's multiply-adds a second, where a weight serves many tokens
  double device_products = 1;  // the GPU's multiply-adds a second, where a weight serves many tokens
  double device_start = 0;     // seconds that the GPU's expert kernels take however little they do
  double disk_seconds = 0;     // for each byte of experts that the host needs, on average
  double dense_products = 0;   // multiply-adds for each token, from one layer's experts to the next's
  double key_products = 0;     // what a layer's attention adds to those for each key that a token sees
};

// The cost model for *misses*, the routed experts that no GPU caches. A miss can be computed on the CPU, or on the GPU
// after crossing PCIe in one of two ways:
//   fetched    after routing, by a kernel that reads pinned RAM. Only routed experts cross, but the GPU waits for them.
//   streamed   ahead of routing, by the host, for a prefill chunk. The copy overlaps compute, but may go unused.
//
// The model starts from the plan's figures and follows what steps measure, so it sees the CPU and PCIe slow each other
// down, and a machine that is busy with something else. It has no lock: the mailbox thread calls observe_cpu() while a
// step runs, and the step thread changes the model only between steps.
class MissModel {
 public:
  // A layer's misses in one step.
  struct Load {
    const ExpertLayer& layer;
    int rows;
    int per_token;
    int absent;       // experts that only the host has
    double keys = 0;  // that a row attends to, on average
  };
  struct Stream {
    int count;  // experts sent ahead of routing; the CPU takes the others
    double seconds;
  };

  // Whether `seconds` beats `than` by a margin. The estimates assume uniform routing, but real routing is skewed. That
  // helps a choice made after routing and hurts one made before, so streaming has to win clearly.
  static bool is_clearly_faster(double seconds, double than) { return seconds < 0.9 * than; }

  // Unless the host's experts are `pinned`, they have to be copied to a pinned ring before they can cross PCIe.
  MissModel(const ExpertPaces& paces, const ExpertLayer& typical, bool pinned);

  MissCosts costs() const;
  // Bytes a second at which the host can send experts while the CPU computes others.
  double send_rate() const { return send_rate_; }
  // A layer's time, its dense work included, were routing uniform. dispatched_seconds() is for a GPU that fetches up to
  // `fetchable` experts once it has routed. best_stream() is for streaming, and also picks how many experts to stream.
  double dispatched_seconds(const Load& load, int fetchable) const;
  Stream best_stream(const Load& load) const;
  // The bytes of a layer's `streamed` experts that have to arrive during its attention, for PCIe never to be idle while
  // the GPU will yet wait for it.
  uint64_t bytes_ahead(const Load& load, int streamed) const;

  void observe_cpu(uint64_t expert_bytes, int experts, int uses, double seconds);
  void observe_fetch(uint64_t bytes, double seconds);
  // Call it once a step. See Estimate.
  void relax();

 private:
  struct Prices;
  Prices price(const Load& load) const;

  ExpertPaces paces_;
  double send_rate_;
  double idle_send_rate_;  // bytes a second while the CPU computes no experts
  // Seconds a byte, as in MissCosts.
  double link_start_;
  double device_token_;
  Estimate fetch_;
  Estimate cpu_;
  Estimate cpu_token_;
};

}  // namespace moraine
