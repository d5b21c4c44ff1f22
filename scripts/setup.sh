#!/usr/bin/env bash
# Create .venv and install this checkout into it. Does nothing when it is up to date.
#
#   scripts/setup.sh [EXTRA...]    extras: lpips tensorboard viewer slurm dev
#
# PYTHON names the interpreter for a new .venv. TORCH is the pip requirement for its torch; a torch that
# .venv already has is kept, so you can also install the build for your driver there first.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

tested_torch="torch==2.13.0"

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

install() {
    .venv/bin/python -m pip install --disable-pip-version-check "$@" ||
        fail "pip could not install ${*: -1}. Its messages are above; run this again once that is mended."
}

extras=$(IFS=,; echo "$*")
for extra in "$@"; do
    [[ $extra =~ ^(lpips|tensorboard|viewer|slurm|dev)$ ]] ||
        fail "There is no extra named '$extra'. Choose from lpips, tensorboard, viewer, slurm and dev."
done

# One stamp per set of extras. It holds the folder too, since the install points into the checkout.
stamp=".venv/splatmerge-installed${extras:+-$extras}"
state="$(pwd -P) $(cksum <pyproject.toml)"
if [[ -x .venv/bin/python && -f $stamp && $(<"$stamp") == "$state" ]]; then
    exit 0
fi

.venv/bin/python -m pip --version >/dev/null 2>&1 || create_venv
is_recent .venv/bin/python || fail ".venv has a Python older than 3.11. Delete .venv and run this again."
.venv/bin/python -m pip show --quiet torch 2>/dev/null || install "${TORCH:-$tested_torch}"
install --editable ".${extras:+[$extras]}"
echo "$state" >"$stamp"
