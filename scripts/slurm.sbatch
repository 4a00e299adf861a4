#!/bin/bash
# Usage: sbatch scripts/slurm.sbatch MODEL IMAGENET_DIRECTORY RUN_DIRECTORY [OPTIONS OF zoo train]
# The run directory must be on a file system that every node sees.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=12
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append

# In SLURM 22.05, srun does not inherit --cpus-per-task. The zoo takes the device and node counts from srun.
srun --cpus-per-task "$SLURM_CPUS_PER_TASK" \
    zoo train --config imagenet_papers --model "$1" --data.source "$2" --out "$3" --resume "${@:4}"
status=$?

# 143: it saved a checkpoint on SIGTERM, five minutes before the time limit.
if [ "$status" -eq 143 ]; then scontrol requeue "$SLURM_JOB_ID"; fi
exit "$status"
