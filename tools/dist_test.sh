#!/usr/bin/env bash
# Takes the same environment variables as dist_train.sh.
set -euo pipefail
[ $# -ge 3 ] || { echo "usage: $0 CONFIG CHECKPOINT GPUS [test.py's flags]" >&2; exit 2; }
exec bash "$(dirname "$0")/launch.sh" "$3" test "$1" "$2" "${@:4}"
