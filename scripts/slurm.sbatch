#!/usr/bin/env bash
# sbatch scripts/slurm.sbatch sft recipe.yaml --output /shared/runs/first
#
# One launcher on each node; it starts a rank for each GPU, and reads the node count, its own number and the meeting
# point from Slurm. Submit from an environment that has lorafit, with the output folder on storage that all nodes share.
#SBATCH --job-name=lorafit
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
# Half an hour before the limit, the run is told to finish its step and save. Submit it again to continue. If a step, an
# evaluation and a save can take longer, give more: sbatch --signal=USR1@3600. Slurm signals every process of the job,
# and TERM would shut vLLM down in the middle of that last step.
#SBATCH --signal=USR1@1800
set -euo pipefail

# --resume starts from step 1 if there is no checkpoint yet, so one command serves the first start and every requeue.
srun --cpus-per-task="$SLURM_CPUS_ON_NODE" --kill-on-bad-exit=1 lorafit "$@" --resume
