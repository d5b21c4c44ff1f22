#!/usr/bin/env bash
# Set up, then check lint, format, types and import order, and run the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

bash scripts/setup.sh dev
export PATH="$PWD/.venv/bin:$PATH"
# The tests run in several processes, and threads that compete for a core spend their time spinning.
export OMP_NUM_THREADS=1

failed=""
check() {
    echo "== $*"
    "$@" || failed+=" $1"
}

check ruff check .
check ruff format --check .
check mypy
check lint-imports
check pytest --numprocesses auto --maxprocesses 4 --dist loadfile "$@"

if [[ -n $failed ]]; then
    echo "Failed:$failed" >&2
    exit 1
fi
