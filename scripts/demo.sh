#!/usr/bin/env bash
# Set up, then run the whole job on a generated scene. Arguments go to scripts/demo.py.
set -euo pipefail
root=$(dirname "${BASH_SOURCE[0]}")/..

bash "$root/scripts/setup.sh"
[[ -d $root/.venv/Scripts ]] && bin=Scripts || bin=bin  # Scripts on Windows
exec "$root/.venv/$bin/python" -m splatmerge demo "$@"
