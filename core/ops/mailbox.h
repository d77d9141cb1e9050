#pragma once

#include <cstdint>

namespace moraine {

// How a device hands work to the CPU without leaving its queue: the experts that it lacks or, in a mailbox of its own,
// attention over keys in host RAM. All of it is mapped host memory.
//
// For each layer in order, the device writes the request, then `tokens` and `misses`, and then stores the step's
// number in `posted` with release order. The host acquires that and, unless `misses` is 0, writes the reply and stores
// the number in `answered` with release order. The device waits for an answer before it posts the next layer, so all
// layers share one request and one reply. With no miss it writes no request and does not wait.
//
// Words that different sides write are on different cache lines.
struct Mailbox {
  struct Slot {
    alignas(128) uint32_t posted;
    int32_t tokens;
    int32_t misses;     // routes in the request that are not -1; for attention, its tokens
    int64_t posted_at;  // by the device's clock
    alignas(128) uint32_t answered;
    // When the device's wait began and ended, by its own clock. Valid if the layer had misses and the answer came.
    alignas(128) int64_t waited_from;
    int64_t waited_until;
  };
  struct Control {
    // The number of the last step in which a wait gave up. Its later layers post no misses and do not wait.
    alignas(128) uint32_t abandoned;
  };

  Slot* slots = nullptr;  // [layers]
  Control* control = nullptr;
  float* input = nullptr;      // request: [tokens][width]
  int32_t* experts = nullptr;  // request: [tokens][experts a token]; -1 where the host has nothing to do
  float* weights = nullptr;    // request: [tokens][experts a token], the routing weights
  float* reply = nullptr;      // [tokens][width]: the weighted sum of the requested experts, 0 for a token with none
  uint32_t patience_ms = 0;    // the device gives up once it has waited so long in one step, over all layers
};

}  // namespace moraine
