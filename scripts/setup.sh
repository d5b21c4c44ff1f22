#!/usr/bin/env bash
# Create .venv and install this checkout into it. Does nothing when it is up to date.
#
#   scripts/setup.sh [EXTRA...]    extras: tensorboard viewer video slurm dev
#
# It installs the torch that this machine's NVIDIA driver runs. On Windows, run it in Git Bash.
# PYTHON names the interpreter for a new .venv. TORCH is the pip requirement for another torch; a torch that
# .venv already has is kept.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

tested_torch="torch==2.13.0"  # for CUDA 13, which needs driver 580
cuda12_torch="torch==2.10.0"  # for CUDA 12.8, which needs driver 525; it brings NVRTC 12 too

[[ $OSTYPE == msys* || $OSTYPE == cygwin* ]] && windows=yes bin=.venv/Scripts || windows="" bin=.venv/bin

fail() {
    echo "Error: $*" >&2
    exit 2
}

is_recent() {
    "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null
}

create_venv() {
    local candidates=(python3 python3.13 python3.12 python3.11 python3.14 python) python
    [[ -z ${PYTHON:-} ]] || candidates=("$PYTHON")
    for python in "${candidates[@]}"; do
        if is_recent "$python"; then
            echo "Creating .venv with $("$python" --version)"
            "$python" -m venv .venv ||
                fail "$python cannot create a virtual environment. On Debian or Ubuntu, install python3-venv."
            return
        fi
    done
    fail "splatmerge needs Python 3.11 or newer, and ${candidates[0]} is" \
        "$("${candidates[0]}" --version 2>&1 | grep '^Python' || echo "not found")." \
        "Name a newer one, as in PYTHON=python3.12 scripts/setup.sh, or use environment.yml with conda."
}

# Prints torch's version and its CUDA's major version, if any. Importing torch would take seconds.
torch_build() {
    "$bin/python" -c '
import importlib.util, runpy
build = runpy.run_path(importlib.util.find_spec("torch").submodule_search_locations[0] + "/version.py")
print(build["__version__"].partition("+")[0], (build["cuda"] or "").partition(".")[0], end="")'
}

install() {
    "$bin/python" -m pip install --disable-pip-version-check "$@" ||
        fail "pip could not install ${*: -1}. Its messages are above; run this again once that is fixed."
}

install_torch() {
    local driver requirement=$tested_torch cuda=cu130
    driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null) || driver=""
    [[ $driver =~ ^[0-9]+ ]] && driver=${BASH_REMATCH[0]} || driver=0
    if [[ -n ${TORCH:-} ]]; then
        install "$TORCH"
        return
    elif ((driver >= 525 && driver < 580)); then
        echo "NVIDIA driver $driver is too old for CUDA 13: installing $cuda12_torch, built for CUDA 12."
        requirement=$cuda12_torch cuda=cu128
    fi
    if [[ $windows ]] && ((driver >= 525)); then  # PyPI's torch for Windows has no CUDA
        install --index-url "https://download.pytorch.org/whl/$cuda" "$requirement"
    else
        install "$requirement"
    fi
}

extras=$(IFS=,; echo "$*")
for extra in "$@"; do
    [[ $extra =~ ^(tensorboard|viewer|video|slurm|dev)$ ]] ||
        fail "There is no extra named '$extra'. Choose from tensorboard, viewer, video, slurm and dev."
done

# One stamp per set of extras. It holds the folder too, since the install points into the checkout.
stamp=".venv/splatmerge-installed${extras:+-$extras}"
state="$(pwd -P) $(cksum <pyproject.toml)"
if [[ -x $bin/python && -f $stamp && $(<"$stamp") == "$state" ]]; then
    exit 0
fi

"$bin/python" -m pip --version >/dev/null 2>&1 || create_venv
is_recent "$bin/python" || fail ".venv has a Python older than 3.11. Delete .venv and run this again."
"$bin/python" -m pip show --quiet torch 2>/dev/null || install_torch
read -r version cuda <<<"$(torch_build)"
beside=("torch==$version")  # so that no other package replaces it
if [[ $cuda ]]; then
    beside+=("cuda-bindings==$cuda.*")
elif [[ ,$extras, == *,dev,* && $OSTYPE == linux* ]]; then
    beside+=("nvidia-cuda-nvrtc>=13")  # never beside CUDA 12: its kernels would need driver 580
fi
install "${beside[@]}" --editable ".${extras:+[$extras]}"
"$bin/python" -c '
from splatmerge.utils.device import choose_device
from splatmerge.utils.command import run_command
run_command(lambda: print("splatmerge will run on", choose_device("auto")))'
if [[ ,$extras, == *,dev,* ]]; then
    "$bin/python" scripts/fetch_engine.py
fi
echo "$state" >"$stamp"
