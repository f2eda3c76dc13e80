#!/usr/bin/env bash
# Runs one of the tools under srun: slurm_launch.sh PARTITION JOB_NAME TOOL [its arguments]
set -euo pipefail
gpus=${GPUS:-8}
per_node=${GPUS_PER_NODE:-$((gpus < 8 ? gpus : 8))}
read -ra extra <<<"${SRUN_ARGS:-}"
[ -z "${PORT:-}" ] || export MASTER_PORT=$PORT

# On SIGTERM srun kills its tasks, but it forwards SIGUSR1, on which they save a checkpoint.
# In a process group of its own (set -m), a signal to this script's group does not reach it.
set -m
srun --partition="$1" --job-name="$2" --gres="gpu:$per_node" --ntasks="$gpus" \
    --ntasks-per-node="$per_node" --cpus-per-task="${CPUS_PER_TASK:-5}" --kill-on-bad-exit=1 \
    ${extra[@]+"${extra[@]}"} "${PYTHON:-python}" -u "$(dirname "$0")/$3.py" --launcher slurm \
    "${@:4}" </dev/null &
job=$!
set +m
trap 'kill -USR1 "$job"' TERM USR1
trap 'kill -TERM "$job"' INT HUP
while :; do # a signal ends `wait` early
    wait "$job" && status=0 || status=$?
    kill -0 "$job" 2>/dev/null || exit "$status"
done
