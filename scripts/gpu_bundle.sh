#!/usr/bin/env bash
# Usage: scripts/gpu_bundle.sh [ARCH]
# Makes build/gpu-bundle/ and build/gpu-bundle.tar.xz from the configured folder build/: all that gpu_check.sh needs on
# a host with a GPU of that architecture (90 by default), its driver, cuBLAS, Python and numpy. With `none` for ARCH, the
# bundle has only the simulator, and needs no nvcc to make.
set -euo pipefail
cd "$(dirname "$0")/.."

arch=${1:-90}
arch=${arch#sm_}
if [[ ! $arch =~ ^([0-9]{2,3}[af]?|none)$ ]]; then
  echo "gpu_bundle: '$arch' is not a GPU architecture, such as 86 or 90" >&2
  exit 2
fi

limit=$((26 << 20)) # With the sources, it stays under 64 MiB.
bundle=build/gpu-bundle
programs=(moraine ops_tests cuda_bench cache_bench pin_bench)
cmake --build build --target "${programs[@]}" moraine_cuda_simulated
files=("${programs[@]/#/build/}" build/libmoraine_cuda_simulated.so)

# Only the module depends on the architecture, so only that may need a build of its own.
if grep -qxE "CMAKE_CUDA_ARCHITECTURES:[A-Z]+=$arch" build/CMakeCache.txt && [[ -f build/libmoraine_cuda.so ]]; then
  files+=(build/libmoraine_cuda.so)
elif [[ $arch != none ]]; then
  tree=build/gpu-bundle-module
  cmake -S . -B $tree -G Ninja -DMORAINE_CUDA=ON -DCMAKE_CUDA_ARCHITECTURES="$arch" -DMORAINE_TESTS=OFF -DMORAINE_BENCH=OFF
  cmake --build $tree --target moraine_cuda
  files+=("$tree/libmoraine_cuda.so")
fi

rm -rf $bundle $bundle.tar.*
mkdir -p $bundle/lib
for file in "${files[@]}"; do strip -o "$bundle/${file##*/}" "$file"; done
cp --parents -r tests/fixtures tools/oracle/{__init__,check,check_encoders}.py tools/synth_*.py models/demo.gguf $bundle
rm -r $bundle/tests/fixtures/{models-2,encoders} # Too large: the check reads these from the sources.
rm -r $bundle/tests/fixtures/{drafts,kv-*} # No step reads these.
cp scripts/gpu_check.sh LICENSE $bundle
echo "commit $(git describe --always --dirty 2>/dev/null || echo unknown), built for sm_$arch" >$bundle/BUILD

# glibc must match the host's loader, and CUDA's libraries are the host's own.
ldd "${files[@]}" | awk '$2 == "=>" && $3 ~ /^\// { print $3 }' |
  grep -Ev '/(ld-linux[^/]*|lib(c|m|mvec|dl|rt|pthread|resolv|util|cuda|cudart|cublas|cublasLt))\.so' | sort -u |
  xargs -d '\n' cp -L -t $bundle/lib
# RPATH, unlike RUNPATH, also serves the libraries' own dependencies.
# shellcheck disable=SC2016
patchelf --force-rpath --set-rpath '$ORIGIN/lib' "${programs[@]/#/$bundle/}"

tar -C build -I 'xz -T0' -cf $bundle.tar.xz gpu-bundle
size=$(stat -c %s $bundle.tar.xz)
if ((size >= limit)); then
  echo "gpu_bundle: $bundle.tar.xz has $((size >> 20)) MiB, and must stay under $((limit >> 20))" >&2
  exit 1
fi
echo "$bundle.tar.xz: $((size >> 20)) MiB, for sm_$arch. On the GPU host, unpack it and run gpu-bundle/gpu_check.sh"
