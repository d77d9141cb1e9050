#pragma once

#include <string>
#include <vector>

#include "core/backend.h"
#include "engine/model_facts.h"
#include "engine/profile/balance.h"
#include "engine/profile/meters.h"
#include "engine/schedule/prompt_progress.h"
#include "io/config/config.h"

// What an engine tells of itself.
namespace moraine {

enum class ModelKind { kChat, kEmbedding, kRerank };  // the last two are encoders

constexpr const char* name(ModelKind kind) {
  return kind == ModelKind::kChat ? "chat" : kind == ModelKind::kEmbedding ? "embedding" : "rerank";
}

// What stays the same while a model is loaded. Until it first is, only what the file and the settings say is set, and
// `context` is the most that a plan may give.
struct EngineInfo {
  std::string model_name;
  std::string architecture;
  ModelKind kind = ModelKind::kChat;
  DeviceKind device = DeviceKind::kCpu;
  std::string device_name;
  std::string isa;
  std::string expert_mode;  // "pinned", "unpinned", "mmap" or "cached"
  std::string disk_io;      // "io_uring", "threads", or "none" without a disk tier
  DrafterKind drafter = DrafterKind::kOff;
  int threads = 0;
  int context = 0;
  int vocabulary = 0;
  int parallel = 0;
  int queue_limit = 0;      // requests that may wait beyond `parallel`
  uint64_t vram_bytes = 0;  // taken on all GPUs
  uint64_t ram_bytes = 0;
  uint64_t request_bytes = 0;  // the memory that the plan has for a server's requests
  int connections = 0;         // that the plan has memory for
  ModelFacts facts;
  SamplingSettings sampling;  // defaults: the TOML file's, and else the model file's
};

struct EngineStatus {
  struct Tier {
    uint64_t capacity = 0;  // bytes
    uint64_t used = 0;
    uint64_t hit_tokens = 0;  // prompt tokens that the prefix cache found in this tier, since start
  };
  Tier kv_vram;
  Tier kv_host;
  Tier kv_disk;
  uint64_t borrowed_vram = 0;  // what the KV cache has taken from the expert cache just now
  // The counts and the balances are totals since the engine started.
  ExpertCounts experts;
  RequestMeters requests;
  Balance prefill;
  Balance decode;
  Balance all;                          // prefill and decode together, with the bytes that moved while idle
  std::vector<PromptProgress> prompts;  // the long ones that are in prefill, oldest first
  int running = 0;
  int queued = 0;
  std::string fault;         // set once no step can succeed
  bool device_lost = false;  // the fault is a GPU's, and lasts until the process ends
};

}  // namespace moraine
