#!/bin/bash
# Trains on several Slurm nodes, with one torchrun agent a node and one rank a GPU:
#   RUN_DIR=s3://BUCKET/run sbatch --nodes 4 launch/slurm.sbatch criteo data.path=s3://BUCKET/criteo data.stream=true
# Submit it with distembed's environment active. Without RUN_DIR, submit from a folder that every node sees.
# The job saves when it is preempted, and five minutes before its time limit, when it also requeues itself.
# A job that is requeued keeps its id, and so goes on from its last checkpoint.
#SBATCH --job-name distembed
#SBATCH --nodes 2
#SBATCH --ntasks-per-node 1
#SBATCH --gpus-per-node 8
#SBATCH --cpus-per-task 64
#SBATCH --time 12:00:00
#SBATCH --requeue
#SBATCH --signal B:USR1@300
#SBATCH --open-mode append
set -euo pipefail

gpus=${SLURM_GPUS_PER_NODE##*:}  # given as 8 or as h100:8
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export OMP_NUM_THREADS=$((SLURM_CPUS_PER_TASK / gpus))
# Triton's cache is in the home folder by default, where compiles from several nodes at once can crash.
export TRITON_CACHE_DIR=${TRITON_CACHE_DIR:-/tmp/triton-$UID-$SLURM_JOB_ID}
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=270  # or torchrun would kill its ranks 30 seconds after SIGTERM

out_of_time=
trap 'out_of_time=1; scancel --signal TERM "$SLURM_JOB_ID"' USR1  # this reaches torchrun, and not the script
trap : TERM  # a preemption reaches the script too, which must outlast the save

srun --cpus-per-task "$SLURM_CPUS_PER_TASK" --kill-on-bad-exit torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" \
    --nproc-per-node "$gpus" \
    --rdzv-backend c10d \
    --rdzv-endpoint "$first_node:$((20000 + SLURM_JOB_ID % 10000))" \
    --rdzv-id "$SLURM_JOB_ID" \
    --max-restarts 3 \
    -m distembed train "$@" "output=${RUN_DIR:-runs/slurm-$SLURM_JOB_ID}" resume=true &
step=$!
# A trap ends `wait` early.
while status=0; wait "$step" || status=$?; kill -0 "$step" 2>/dev/null; do :; done
if [[ $out_of_time && $status != 0 ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
