#!/bin/bash
#SBATCH --job-name=precond
#SBATCH --array=0-7
#SBATCH --gpus-per-task=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=16G
#SBATCH --time=01:00:00
#SBATCH --requeue

# sbatch precond.sbatch LIST OUT_DIR [OPTION...]
# The number of shards is fixed here, so that `sbatch --array=3,5` redoes the same two shards.
SHARDS=${SHARDS:-8}

# Some releases of Slurm do not pass --cpus-per-task on to srun.
exec srun --cpus-per-task="$SLURM_CPUS_PER_TASK" \
  precond precondition --from-list "$1" --out-dir "$2" "${@:3}" \
  --shard "$SLURM_ARRAY_TASK_ID/$SHARDS" --skip-existing --keep-going
