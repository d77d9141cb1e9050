#!/bin/sh
# Fails if an object compiled for one instruction set defines a function outside that set's namespace. The linker could
# pick such a copy for the whole program, which would then crash on an older processor.
set -eu
symbols=$("${NM:-nm}" --defined-only --demangle "$@")
! printf '%s\n' "$symbols" | grep ' [TW] ' | grep -Ev 'moraine::cpu::(avx|neon)'
