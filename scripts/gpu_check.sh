#!/usr/bin/env bash
# Usage: gpu_check.sh [--simulated] [PART...]
# Checks and measures Moraine on GPU 0, from inside the bundle that `make gpu-bundle` makes. Each part ends within nine
# minutes, and does the most informative things first. With no PART it does `first`.
#
#   first      the self-test, the bundled model, every op, pinning, the oracle with experts on both sides, and some speeds
#   oracle     the oracle under the other placements, in int8, and without fused launches, kernel overlap or graphs
#   families   the oracle of the newer families and the encoders (run it in the root of the sources), and some speeds
#   sanitizer  compute-sanitizer's memcheck, racecheck and synccheck
#   speed      the speed of Qwen3-30B-A3B (needs 20 GB of RAM, and as much again in /dev/shm or on disk)
#   giants     four layers of each giant family, and a long context
#   kernels    each op at the shapes of real models
#
# It leaves summary.txt, which is for pasting into a bug report, and log.txt in $OUT (./gpu-check by default). Both are
# current at every moment. It fails if a step fails, falls back to something slower, or does not get its turn.
# --simulated runs the same steps on the CUDA simulator with tiny sizes, which checks this script and no GPU.
set -uo pipefail

simulated=false
[[ ${1-} != --simulated ]] || { simulated=true && shift; }
(($#)) || set -- first
for part; do
  [[ ! $part =~ ^(first|oracle|families|sanitizer|speed|giants|kernels)$ ]] || continue
  [[ $part == --help ]] || echo "gpu_check: there is no part '$part'" >&2
  sed -n '2,/^set /s/^# \?//p' "$0"
  [[ $part == --help ]] && exit 0 || exit 2
done

newer_models=$PWD/tests/fixtures/models-2 encoders=$PWD/tests/fixtures/encoders
mkdir -p "${OUT:=gpu-check}" && OUT=$(realpath "$OUT") && cd "$(dirname "$0")" || exit
if [[ ! -x moraine ]]; then
  echo "gpu_check: run the copy in the bundle that 'make gpu-bundle' makes" >&2
  exit 2
fi

scratch=$(mktemp -d) || exit
model_folder=$scratch
trap 'rm -rf "$scratch" "$model_folder"' EXIT
unset MORAINE_CUDA_MODULE MORAINE_CUDA_OVERLAP MORAINE_CUDA_INT8
export MORAINE_REQUIRE_GPU=1 MORAINE_FIXTURES=$PWD/tests/fixtures PYTHONUNBUFFERED=1 PYTHONDONTWRITEBYTECODE=1 XDG_CACHE_HOME=$scratch
readonly PART_SECONDS=${MORAINE_CHECK_SECONDS:-525}
on_gpu=(--set 'gpu.devices=[0]')

if $simulated; then
  export MORAINE_CUDA_MODULE=$PWD/libmoraine_cuda_simulated.so
  on_gpu+=(--set model.context=384) # The warm-up reads a prompt of that length.
elif [[ $(ldd ./libmoraine_cuda.so 2>&1) =~ (libcublas\.so[.0-9]*)\ =\>\ not\ found ]]; then
  # cuBLAS may be with a toolkit that is off the library path, or in a Python package.
  packages=$(python3 -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
  cublas=$(find -H /usr/local/cuda* /opt/cuda* "$packages/nvidia" -name "${BASH_REMATCH[1]}" -print -quit 2>/dev/null)
  [[ -z $cublas ]] || export LD_LIBRARY_PATH=${cublas%/*}${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
fi

# either REAL SIMULATED
either() { if $simulated; then echo "$2"; else echo "$1"; fi; }

# Steps, and their record.

record=() failures=0 child=

# The summary is written anew around every step, with a last line that says how things stand.
write_summary() { printf '%s\n' "${record[@]}" "$1" >"$OUT/summary.new" && mv "$OUT/summary.new" "$OUT/summary.txt"; }

finish() {
  write_summary "$1"
  printf '\n=== %s/summary.txt\n' "$OUT"
  cat "$OUT/summary.txt"
  exit "$2"
}

cut_off() {
  [[ -z $child ]] || kill "$child" 2>/dev/null
  finish "FAILED: cut off during ${name-the start}" 1
}
trap cut_off INT TERM HUP

# Adds the last step's lines that match a pattern to the summary, without the names of the user's folders.
quote() {
  local line
  while IFS= read -r line; do
    line=${line//"$PWD"/.}
    [[ ${HOME:-/} == / ]] || line=${line//"$HOME"/\~}
    record+=("    ${line:0:400}")
  done < <(grep -aE "$1" "$scratch/output" | head -n "${2:-40}")
}

# step NAME SECONDS COMMAND...
step() {
  name=$1
  local limit=$2 start=$SECONDS verdict=ok code=0
  shift 2
  : >"$scratch/output"
  ((limit <= deadline - SECONDS)) || limit=$((deadline - SECONDS))
  if ((limit <= 0)); then
    verdict="NOT RUN: this part's time was up"
  else
    write_summary "UNFINISHED: in $name, if this is the last word"
    echo "=== $name: $*" | tee -a "$OUT/log.txt"
    # In the background, so that a signal is acted on at once.
    { exec timeout --kill-after=5 "$limit" stdbuf -oL "$@" </dev/null >"$scratch/output" 2>&1; } &
    child=$!
    tail --pid=$child --sleep-interval=0.05 --follow --lines=+1 "$scratch/output" | tee -a "$OUT/log.txt" &
    wait "$child"
    code=$? child=
    wait
    if ((code == 124 || code == 137)); then
      verdict="FAILED: over $limit s"
    elif ((code != 0)); then
      verdict="FAILED: status $code"
    elif grep -aqE "$FALLBACKS" "$scratch/output"; then
      verdict="FAILED: fell back"
    fi
  fi
  record+=("$(printf '%-30s %4d s  %s' "$name" $((SECONDS - start)) "$verdict")")
  [[ $verdict != ok ]] || return 0
  ((++failures))
  quote "$FALLBACKS|error|FAIL|not within|NVIDIA|^=========.*(Invalid|hazard|Barrier)" 4
  return 1
}
# How the program and the tests say that they did something else than was asked.
readonly FALLBACKS='falling back|planning again|no room to pin|so it runs on the CPU|\[  SKIPPED \]'

describe_host() {
  record+=("$(./moraine --version 2>&1), $(cat BUILD)"
    "$(. /etc/os-release && echo "$PRETTY_NAME"), Linux $(uname -r)"
    "$(sed -n 's/^model name\s*: //p;T;q' /proc/cpuinfo | grep . || uname -m), $(nproc) threads, $(awk '/^MemTotal/ { printf "%.0f", $2 / 2^20 }' /proc/meminfo) GiB")
  if $simulated; then
    record+=("SIMULATED: no GPU took part, and the figures mean nothing")
  else
    local facts=name,driver_version,memory.total,pcie.link.gen.max,pcie.link.width.max,display_active
    record+=("$(timeout 10 nvidia-smi --query-gpu=$facts --format=csv 2>&1 | head -n 9)")
  fi
  record+=("")
}

# The checks.

ops_device=$(either cuda simulated)

op_suites() {
  ./ops_tests --gtest_list_tests --gtest_filter="On/$(either '*' 'Queue').*/$ops_device" | sed -n 's|^On/\(.*\)\.$|\1|p'
}

# An illegal address fails every later test in its process. So each suite has one, and if it fails, each of its tests.
check_ops() {
  local suite test
  for suite in $(op_suites); do
    step "ops $suite" 60 ./ops_tests --gtest_brief=1 --gtest_filter="*/$suite.*/$ops_device" && continue
    for test in $(./ops_tests --gtest_list_tests --gtest_filter="*/$suite.*/$ops_device" | awk '/^  / { print $1 }'); do
      step "  ${test%/*}" 20 ./ops_tests --gtest_brief=1 --gtest_filter="*/$suite.$test"
    done
  done
}

# compare NAME SETTINGS CHECKER...
compare() {
  # The checker keeps its servers' logs to itself, so they write to this step's output.
  local server="bash -c 'exec \"\$@\" 2>>\"\$0\"' $scratch/servers ./moraine serve {model} --port {port} ${on_gpu[*]}"
  : >"$scratch/servers"
  # shellcheck disable=SC2016,SC2086
  step "$1" 150 bash -c '"$@"; code=$?; grep -aE "warning|error|no room" "$0" | sort -u; exit $code' "$scratch/servers" \
    "${@:3}" --timeout 120 --server "$server $(printf -- '--set %s ' $2)"
}

# oracle NAME SETTING...
oracle() {
  # shellcheck disable=SC2046
  compare "oracle $1" "${*:2}" python3 tools/oracle/check.py "$oracle_models" $(either '' "$tiny")
}
oracle_models=tests/fixtures/models
tiny=deepseek2-odd-old

# write_model PRESET ARGUMENT...
write_model() {
  if [[ $model_folder == "$scratch" ]] && (($(df --output=avail -BG /dev/shm 2>/dev/null | tr -dc 0-9) + 0 >= 30)); then
    model_folder=$(mktemp -d -p /dev/shm) || model_folder=$scratch
  fi
  model=$model_folder/model.gguf
  # shellcheck disable=SC2046
  step "write $*" 180 python3 tools/synth_model.py "$1" "$model" "${@:2}" $(either '' '--layers 1 --hollow') || return
  ! $simulated || model=tests/fixtures/models/$tiny.gguf
}

# bench NAME PROMPTS TOKENS ARGUMENT...
bench() {
  local prompts=$2 tokens=$3 small=()
  ! $simulated || prompts=$((${2%%,*} > 0 ? 4 : 0)) tokens=2 small=(--set model.context=32)
  step "bench $1" 180 ./moraine bench "$model" "${on_gpu[@]}" --set kv.disk=0 --prompt "$prompts" --generate "$tokens" "${small[@]}" "${@:4}" &&
    quote '^(bandwidth|prefill|decode) '
}

part_first() {
  step "doctor and self-test" 90 ./moraine doctor "${on_gpu[@]}" --set kv.disk=0 --set server.port=0
  quote '^(ok|warning|fault) +(driver|gpu|kernels|pinning)|^ {20}' 24
  step "bundled model" 60 ./moraine run models/demo.gguf "Good evening." --temperature 0 --max-tokens "$(either 48 1)" "${on_gpu[@]}" --set kv.disk=0 \
    --set model.context="$(either auto 24)" --set server.parallel="$(either auto 1)" &&
    quote '^[A-Z[]' 3
  check_ops
  # shellcheck disable=SC2046
  step pinning 90 ./pin_bench $(either '' 2) && quote '^(pinned|copied)'
  # 300 KiB holds some of each tiny model's experts, so that the GPU, PCIe and the CPU share a layer.
  oracle cache experts.vram="$(either 300KiB 30KiB)"
  write_model qwen3-30b-a3b --layers 8 || return
  bench "8 layers, experts in RAM" 32,512,4096 128 --set experts.vram=0
  bench "8 layers" 512 128
}

part_oracle() {
  oracle vram experts.vram=auto
  oracle host experts.vram=0
  oracle kv-on-disk kv.vram=0 kv.host=0
  oracle kv-on-host kv.vram=0
  oracle mmap experts.vram=300KiB experts.mode=mmap
  oracle little-ram experts.vram=0 experts.host=200KiB
  oracle vram-and-ram experts.vram=300KiB kv.vram=128KiB
  oracle dense-in-ram gpu.dense=0
  MORAINE_CUDA_INT8=1 oracle int8 experts.vram=300KiB
  oracle plain experts.vram=300KiB gpu.kernels=plain
  oracle no-overlap experts.vram=300KiB gpu.graphs=no-overlap
  oracle no-graphs experts.vram=300KiB gpu.graphs=off
}

part_families() {
  local preset
  oracle_models=$newer_models tiny=qwen2 oracle newer-cache experts.vram=300KiB
  oracle_models=$newer_models tiny=qwen2 oracle newer-kv-on-host kv.vram=0
  compare encoders "model.context=$(either auto 64)" \
    env PYTHONPATH=tools python3 -m oracle.check_encoders "$encoders" --most-tokens "$(either 8192 64)"
  for preset in qwen3.8-flash-next deepseek-v4.1-flash; do
    write_model "$preset" --layers 6 --expert-count 64 --ngram-rows 100000 && bench "$preset" 512 128 --repeat 1
  done
  write_model glm-5.3-flash --layers 6 --expert-count 64 && bench glm-5.3-flash 512 128 --repeat 1
}

# The self-test launches every kernel at small sizes, which is all that the slower tools have time for.
part_sanitizer() {
  local PATH=$PATH:/usr/local/cuda/bin tool suite
  local sanitize=(compute-sanitizer --error-exitcode 9 --report-api-errors no --tool)
  ! $simulated || sanitize=(env -u) # The simulator makes such checks of its own.
  step "compute-sanitizer is there" 10 bash -c "command -v ${sanitize[0]} || { echo 'error: install the CUDA Toolkit'; exit 1; }" || return
  for tool in memcheck synccheck racecheck; do
    step "$tool self-test" 120 "${sanitize[@]}" "$tool" ./moraine doctor "${on_gpu[@]}" --set kv.disk=0 --set server.port=0 --set gpu.graphs=off
  done
  for suite in $(op_suites); do
    step "memcheck $suite" 60 "${sanitize[@]}" memcheck ./ops_tests --gtest_brief=1 --gtest_filter="*/$suite.*/$ops_device"
  done
}

part_speed() {
  local quarter
  quarter=$(either 4.39GB 30KiB)
  write_model qwen3-30b-a3b || return
  bench "experts in RAM" 32,512,4096 128 --set experts.vram=0
  bench "all in VRAM" 512,4096 128
  MORAINE_CUDA_INT8=1 bench "all in VRAM, int8" 512,4096 1 --repeat 1
  bench "all in VRAM, plain" 512,4096 128 --repeat 1 --set gpu.kernels=plain
  bench "a pass" 32768 1 --repeat 1 --set experts.vram=0
  bench "eight sequences" 0 128 --sequences 8 --repeat 1 --set experts.vram=0
  bench "a quarter, uniform" 0 128 --set experts.vram="$quarter"
  write_model qwen3-30b-a3b --local || return
  bench "a quarter, local" 0 512 --set experts.vram="$quarter"
  bench "no overlap" 0 128 --set gpu.graphs=no-overlap
  bench "no graphs, in RAM" 0 128 --set experts.vram=0 --set gpu.graphs=off
  bench "mapped" 4096 16 --repeat 1 --set experts.vram=0 --set experts.mode=mmap
}

part_giants() {
  local preset
  write_model deepseek-v3 --layers 4 && bench "deepseek-v3, in RAM" 512,8192 128 --set experts.vram=0
  for preset in deepseek-v4-flash gpt-oss-120b qwen3-next-80b-a3b; do
    write_model "$preset" --layers 4 && bench "$preset" 512 128 --repeat 1
  done
  write_model qwen3-30b-a3b && bench "half of the KV in RAM" 0 16 --repeat 1 --depth "$(either 131072 8)" \
    --set model.context="$(either 131200 64)" --set kv.vram="$(either 6GiB 1MiB)" --set kv.host="$(either 7GiB 1MiB)"
}

part_kernels() {
  # shellcheck disable=SC2046
  step kernels 400 ./cuda_bench $(either --benchmark_min_time=0.2 --benchmark_list_tests) && quote '^decode_layers'
  step "expert cache" 120 ./cache_bench --benchmark_filter="$(either static_fill policy_step/48)" && quote '^(against|policy)'
}

: >"$OUT/log.txt"
describe_host
deadline=$PART_SECONDS
# The smallest test that needs the GPU. If it fails, it has said why, and nothing else could pass.
if step "open the GPU" 120 ./ops_tests --gtest_brief=1 --gtest_filter="*.GatherCopiesTheNamedRows/$ops_device"; then
  for part; do
    record+=("-- $part")
    "part_$part"
    deadline=$((SECONDS + PART_SECONDS))
  done
fi
((failures == 0)) || finish "FAILED: $failures steps; log.txt has their output" 1
finish "PASSED: $*" 0
