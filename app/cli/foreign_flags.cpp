#include "app/cli/foreign_flags.h"

#include <array>

namespace moraine::cli {
namespace {

constexpr std::string_view kGpuLayers = "-ngl --gpu-layers --n-gpu-layers";
constexpr std::string_view kContextSize = "-c --ctx-size";
constexpr std::string_view kPredict = "-n --predict --n-predict";
constexpr std::string_view kCacheType = "-ctk -ctv --cache-type-k --cache-type-v";
constexpr std::string_view kIsAutomatic = "leave it out, since that is the default";

constexpr auto kForeignFlags = std::to_array<ForeignFlag>({
    // The model
    {"-m --model", "FILE", "give {} as MODEL, with no flag"},
    {"-hf -hfr --hf-repo", "ORG/REPO[:QUANT]", "give hf:{} as MODEL"},
    {"-hff --hf-file", "FILE", "give hf:ORG/REPO:{} as MODEL"},
    {"-hft --hf-token", "TOKEN", "set HF_TOKEN in the environment"},
    {"-mu --model-url", "URL", "give hf:ORG/REPO[:QUANT] as MODEL, or download the file and give its path"},
    {"--offline", "", "set HF_HUB_OFFLINE=1 in the environment"},
    {"-a --alias", "NAME", "use --set model.name={}"},
    {.names = kContextSize, .placeholder = "N", .advice = kIsAutomatic, .values = "0"},
    {kContextSize, "N", "use --set model.context={}"},
    {"--jinja", "", "leave it out, since the model's Jinja template is always used"},
    {"--chat-template-file", "FILE", "use --set model.chat_template={}"},
    {"--chat-template", "NAME", "use --set model.chat_template=FILE, with a Jinja file"},
    {"--mmproj -mm --image", "FILE", "leave it out, since Moraine takes text only"},
    {"--lora", "FILE", "merge the adapter into the model first"},
    {"--embedding --embeddings", "", "leave it out, since /v1/embeddings is always served"},
    {"--rerank --reranking", "", "leave it out, since /v1/rerank is always served"},
    {"--models-dir --models-preset", "PATH",
     "give each file a section [models.NAME] in a TOML file, or leave MODEL out to serve all that `moraine list` "
     "shows"},

    // Placement
    {.names = kGpuLayers, .placeholder = "N", .advice = "use --set gpu.devices=none", .values = "0"},
    {kGpuLayers, "N",
     "leave it out, since the GPU is filled by itself (--set gpu.memory=SIZE or gpu.dense=SIZE limits that)"},
    {"-cmoe --cpu-moe", "", "use --set experts.vram=0"},
    {"-ncmoe --n-cpu-moe", "N",
     "leave it out, since the hot experts of every layer are cached in VRAM (--set experts.vram=SIZE limits that)"},
    {"-ot --override-tensor", "PATTERN",
     "leave it out, since tensors are placed by themselves (--set experts.vram=0 keeps all experts in RAM)"},
    {.names = "-dev --device", .placeholder = "LIST", .advice = "use --set gpu.devices=none", .values = "none"},
    {"-dev --device -sm --split-mode", "LIST", "use --set gpu.devices=[N,N], with CUDA's numbers"},
    {"-mg --main-gpu", "N", "use --set gpu.devices=[{}], with any other GPUs after it"},
    {"-ts --tensor-split", "N,N", "leave it out, or give each GPU's count of layers as --set gpu.layers=[N,N]"},
    {"-fit --fit", "on", "leave it out, since sizes always fit the machine, as `moraine plan` shows"},
    {"-fitt --fit-target", "MiB", "use --set gpu.memory=SIZE, which is the most VRAM to use"},
    {"--mlock --no-mmap", "", "use --set experts.mode=pinned"},
    {"--mmap", "", "use --set experts.mode=mmap"},
    {"--load-mode", "MODE", "use --set experts.mode=pinned or experts.mode=mmap"},
    {.names = "-t --threads -np --parallel", .placeholder = "N", .advice = kIsAutomatic, .values = "-1 0"},
    {"-t --threads -tb --threads-batch", "N", "use --set cpu.threads={}"},
    {"--numa", "TYPE", "leave it out, since NUMA nodes are found"},
    {"-b --batch-size -ub --ubatch-size", "N", "leave it out, since the largest step that fits is used"},
    {"-fa --flash-attn", "on", "leave it out, since attention's scratch never grows with the context"},

    // The KV cache
    {.names = kCacheType, .placeholder = "TYPE", .advice = "use --set kv.type={}", .values = "f16 q8_0"},
    {kCacheType, "TYPE", "use --set kv.type=q8_0, the only type besides f16"},
    {"-nkvo --no-kv-offload", "", "use --set kv.vram=0"},
    {.names = "-cram --cache-ram", .placeholder = "N", .advice = kIsAutomatic, .values = "-1"},
    {"-cram --cache-ram", "N", "use --set kv.host={}MiB"},
    {"--slot-save-path", "DIR", "use --set kv.dir={}"},
    {"--prompt-cache --cache-reuse", "VALUE", "leave it out, since prompts are always cached, also across restarts"},

    // Speculation
    {"-md --model-draft --spec-draft-model", "FILE", "use --set speculation.model={}"},
    {"-hfd -hfrd --hf-repo-draft", "ORG/REPO[:QUANT]", "use --set speculation.model=hf:{}"},
    {"--draft --draft-n --draft-max --spec-draft-n-max", "N",
     "leave it out, or use --set speculation.tokens=N, up to 7"},
    {"--spec-type", "TYPE", "leave it out, or use --set speculation.drafter=mtp, lookup, model or off"},

    // The server
    {"-np --parallel", "N", "use --set server.parallel={}"},
    {"--api-key", "KEY", "use --set server.api_key=KEY"},
    {"--api-key-file", "FILE", "put server.api_key in a TOML file, and use --config FILE"},
    {"-cb --cont-batching --metrics --slots --props", "", "leave it out, since that is always on"},
    {"--keepalive", "TIME",
     "leave it out: `moraine serve` keeps a model loaded, and `moraine run --url URL` chats with it"},

    // Prompts and sampling
    {.names = "-p", .placeholder = "N", .advice = "use --prompt {}", .command = "bench"},
    {.names = "-n --n-gen", .placeholder = "N", .advice = "use --generate {}", .command = "bench"},
    {.names = "-d --n-depth", .placeholder = "N", .advice = "use --depth {}", .command = "bench"},
    {.names = "-r --repetitions", .placeholder = "N", .advice = "use --repeat {}", .command = "bench"},
    {.names = "-f --file",
     .placeholder = "FILE",
     .advice = "give {} after MODEL, with no flag",
     .command = "perplexity"},
    {"--kl-divergence --kl-divergence-base", "FILE", "use `moraine perplexity MODEL TEXTFILE --against REFERENCE`"},
    {"-p --prompt", "TEXT", "give the text after MODEL, as in `moraine run MODEL PROMPT`"},
    {"-f --file", "FILE", "pipe it in, as in `moraine run MODEL < {}`"},
    {"-sys --system-prompt", "TEXT", "use `moraine run --system TEXT`"},
    {"-r --reverse-prompt", "TEXT", "use `moraine run --stop TEXT`"},
    {"-no-cnv --no-conversation", "", "use `moraine run --raw`"},
    {"-i --interactive -cnv --conversation", "", "leave it out, since `moraine run MODEL` chats when it has no prompt"},
    {"--multiline-input -mli", "", R"(leave it out, and put """ around the lines)"},
    {.names = "--verbose", .advice = "leave it out, since the speed is always shown", .command = "run"},
    {"--hidethinking", "", "add 2>/dev/null, since reasoning goes to standard error"},
    {"--format -j --json-schema --grammar --grammar-file", "VALUE",
     "send response_format or grammar in a request to `moraine serve`"},
    {.names = kPredict, .placeholder = "N", .advice = kIsAutomatic, .values = "-1 -2"},
    {.names = kPredict, .placeholder = "N", .advice = "use --max-tokens {}", .command = "run"},
    {kPredict, "N", "use --set sampling.max_tokens={}"},
    {.names = "--temp", .placeholder = "X", .advice = "use --temperature {}", .command = "run"},
    {"--temp --temperature", "X", "use --set sampling.temperature={}"},
    {.names = "-s", .placeholder = "N", .advice = "use --seed {}", .command = "run"},
    {"-s --seed", "N", "send seed in each request"},
    {"--top-k", "N", "use --set sampling.top_k={}"},
    {"--top-p", "X", "use --set sampling.top_p={}"},
    {"--min-p", "X", "use --set sampling.min_p={}"},
    {"--repeat-penalty", "X", "use --set sampling.repeat_penalty={}"},
    {"--repeat-last-n", "N", "use --set sampling.repeat_last_n={}"},
    {"--frequency-penalty", "X", "use --set sampling.frequency_penalty={}"},
    {"--presence-penalty", "X", "use --set sampling.presence_penalty={}"},
    {"--xtc-probability", "X", "use --set sampling.xtc_probability={}"},
    {"--xtc-threshold", "X", "use --set sampling.xtc_threshold={}"},
    {"--mirostat", "N", "use --set sampling.mirostat={}"},
    {"--mirostat-ent", "X", "use --set sampling.mirostat_tau={}"},
    {"--mirostat-lr", "X", "use --set sampling.mirostat_eta={}"},
    {.names = "--reasoning-budget", .placeholder = "N", .advice = "use --set sampling.thinking=off", .values = "0"},
    {"--reasoning-budget", "N", "use --set sampling.thinking=low, or another effort"},
    {"-rea --reasoning", "on", "use --set sampling.thinking={}"},
    {"--reasoning-format", "FORMAT", "leave it out, since reasoning is always returned apart from the answer"},
});

constexpr auto kForeignCommands = std::to_array<ForeignCommand>({
    {"ls", "use `moraine list`"},
    {"rm delete", "use `moraine remove MODEL`"},
    {"show", "use `moraine plan MODEL`, which describes the model and says where it would go"},
    {"start server", "use `moraine serve`"},
    {"chat cli", "use `moraine run MODEL`"},
    {"create",
     "a GGUF file runs as it is, `moraine import` converts safetensors, and `moraine config` prints a TOML file that "
     "takes a Modelfile's place"},
    {"cp", "use `moraine serve MODEL --set model.name=NAME` to serve a model under another name"},
    {"push", "Moraine has no registry: `hf upload` puts a model on Hugging Face"},
    {"signin signout login logout", "Moraine has no accounts: HF_TOKEN or `hf auth login` opens gated models"},
    {"help", "use `moraine --help`, or `moraine COMMAND --help`"},
    {"version -v", "use `moraine --version`"},
});

}  // namespace

std::span<const ForeignFlag> foreign_flags() { return kForeignFlags; }
std::span<const ForeignCommand> foreign_commands() { return kForeignCommands; }

}  // namespace moraine::cli
