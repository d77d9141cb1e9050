#!/usr/bin/env bash
# Installs the Debian or Ubuntu packages of the named groups. Runs apt only when one is missing.
set -euo pipefail

# Stands for whichever package brings Boost 1.81 or later: its name differs between releases.
readonly BOOST=boost

wanted=()
for group in "$@"; do
  case $group in
    build)
      wanted+=(g++ make cmake ninja-build ccache pkg-config "$BOOST" libbenchmark-dev libcli11-dev libeigen3-dev
        libfmt-dev libgmock-dev libgtest-dev libhwloc-dev libpcre2-dev libsimde-dev libspdlog-dev libtbb-dev
        libtomlplusplus-dev liburing-dev libxxhash-dev nlohmann-json3-dev ca-certificates libcurl4-openssl-dev libssl-dev
        libedit-dev libutf8proc-dev python3 libjs-marked node-dompurify)
      ;;
    python) wanted+=(ca-certificates python3 python3-venv) ;;
    lint) wanted+=(clang-format-19 clang-tidy-19) ;;
    sanitizers) wanted+=(clang-19 libclang-rt-19-dev lld-19 llvm-19) ;;
    arm)
      wanted+=(googletest qemu-user)
      [[ $(uname -m) == aarch64 ]] || wanted+=(g++-aarch64-linux-gnu) # There, g++ itself has that name too.
      ;;
    pages) wanted+=(chromium chromium-driver eslint fonts-dejavu-core) ;;
    deb) wanted+=(dpkg-dev) ;;
    bundle) wanted+=(patchelf xz-utils) ;;
    deploy) wanted+=(fish haproxy systemd zsh) ;;
    g++-[0-9][0-9]) wanted+=("$group") ;; # a host compiler for an nvcc that refuses the default one
    *)
      echo "unknown package group '$group': choose from build, python, lint, sanitizers, arm, pages, deb, bundle, deploy and g++-NN" >&2
      exit 2
      ;;
  esac
done

if ! command -v apt-get >/dev/null; then
  echo "This system has no apt. Going on as if it had its own versions of: ${wanted[*]}" >&2
  exit 0
fi

# Counts the names that a package provides too: pkgconf, for one, stands in for pkg-config.
installed=$(dpkg-query --show --showformat='${db:Status-Status} ${Package} ${Provides}\n' |
  sed -n 's/^installed //p' | tr -s ', ' '\n')

missing=()
for package in "${wanted[@]}"; do
  pattern=${package//+/\\+}
  [[ $package != "$BOOST" ]] || pattern='libboost1\.(8[1-9]|9[0-9])-dev'
  grep -qxE "$pattern" <<<"$installed" || missing+=("$package")
done
((${#missing[@]})) || exit 0

as_root=()
if ((EUID != 0)); then
  if ! command -v sudo >/dev/null; then
    echo "Missing packages: ${missing[*]}. There is no sudo, so run as root: bash $0 $*" >&2
    exit 1
  fi
  as_root=(sudo)
fi
apt=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -q -o DPkg::Lock::Timeout=120 -o Acquire::Retries=3)

echo "Installing: ${missing[*]}"
"${apt[@]}" update || echo "apt-get update failed; trying with the package lists at hand" >&2
# Debian 12's default Boost is 1.74, and it has 1.81 beside it. Later releases default to a newer one.
boost_package=libboost-dev
if [[ $(apt-cache search --names-only '^libboost1\.81-dev$') ]]; then boost_package=libboost1.81-dev; fi
"${apt[@]}" install -y --no-install-recommends "${missing[@]/#$BOOST/$boost_package}"

# The tests start their own HAProxy. One that was here before is left as it was.
if [[ " ${missing[*]} " == *" haproxy "* ]]; then
  "${as_root[@]}" invoke-rc.d haproxy stop || true
  "${as_root[@]}" update-rc.d haproxy disable || true
fi
