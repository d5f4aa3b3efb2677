#!/bin/bash
# Runs a sweep on Slurm: sbatch sweep.sbatch sweep.yaml --trainer trl --gpus 8 --storage /shared/runs
# Submit it from the project's folder, with raytrack's environment active. All nodes must share both.
#SBATCH --job-name=sweep
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:TERM@180
set -euo pipefail

head=$SLURMD_NODENAME  # This script runs on the job's first node.
port=$((20000 + SLURM_JOB_ID % 10000))
export RAY_ADDRESS="$head:$port"
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token

# Each Ray node is a job step, so the signal before the time limit does not reach it. Slurm ends the steps with the job.
step=(srun --nodes=1 --ntasks=1 --cpus-per-task="$SLURM_CPUS_ON_NODE")
"${step[@]}" --nodelist="$head" ray start --block --head --port="$port" --include-dashboard=false &

wait_for_nodes() {
    timeout 300 python - "$1" <<'PYTHON'
import sys, time
import ray

while not ray.is_initialized():
    try:
        ray.init(logging_level="ERROR")
    except ConnectionError:
        time.sleep(2)
while sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[1]):
    time.sleep(2)
PYTHON
}

wait_for_nodes 1
for node in $(scontrol show hostnames "$SLURM_JOB_NODELIST"); do
    if [ "$node" != "$head" ]; then
        "${step[@]}" --nodelist="$node" ray start --block --address="$RAY_ADDRESS" &
    fi
done
wait_for_nodes "$SLURM_JOB_NUM_NODES"

# With exec, the sweep itself gets that signal, and its trials save.
exec raytrack sweep --grace-seconds 150 "$@"
