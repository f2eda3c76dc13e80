#!/usr/bin/env bash
# Starts one process per GPU, or CPU ranks if there is no GPU. For several nodes, run it on each with
# NNODES, NODE_RANK, MASTER_ADDR and PORT set.
set -euo pipefail
[ $# -ge 2 ] || { echo "usage: $0 CONFIG GPUS [train.py's flags]" >&2; exit 2; }
exec bash "$(dirname "$0")/launch.sh" "$2" train "$1" "${@:3}"
