#!/usr/bin/env bash
# GPUS, GPUS_PER_NODE, CPUS_PER_TASK and SRUN_ARGS configure the job.
set -euo pipefail
[ $# -ge 3 ] || { echo "usage: $0 PARTITION JOB_NAME CONFIG [train.py's flags]" >&2; exit 2; }
exec bash "$(dirname "$0")/slurm_launch.sh" "$1" "$2" train "${@:3}"
