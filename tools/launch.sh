#!/usr/bin/env bash
# Runs one of the tools under torchrun: launch.sh GPUS TOOL [its arguments]
set -euo pipefail
exec "${PYTHON:-python}" -m mmveca.compat.torchrun \
    --nnodes="${NNODES:-1}" --node-rank="${NODE_RANK:-0}" --nproc-per-node="$1" \
    --master-addr="${MASTER_ADDR:-127.0.0.1}" --master-port="${PORT:-29500}" \
    "$(dirname "$0")/$2.py" --launcher pytorch "${@:3}"
