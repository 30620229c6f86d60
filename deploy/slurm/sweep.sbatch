#!/usr/bin/env bash
# Run a sweep as a job:
#
#     sbatch --gpus-per-node=8 --cpus-per-task=32 --mem=256G deploy/slurm/sweep.sbatch SWEEP.yaml --out DIR
#
# An arm runs on the job's first node, or with `slurm: true` across its nodes. A job that is cut short resumes when it
# is submitted again. Submit it where `twostroke` is on the PATH, or set TWOSTROKE to that program. See docs/deploy.md.
#
#SBATCH --job-name=twostroke-sweep
#SBATCH --output=twostroke-sweep-%j.out
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --signal=B:TERM@60
set -euo pipefail

if (($# == 0)); then
    echo "usage: sbatch [--nodes=N] sweep.sbatch SWEEP.yaml [--out DIR]" >&2
    exit 2
fi
if ! twostroke=$(PATH=$PATH:$PWD/.venv/bin command -v "${TWOSTROKE:-twostroke}"); then
    echo "cannot find ${TWOSTROKE:-twostroke}: activate its environment before sbatch, or set TWOSTROKE to its path" >&2
    exit 2
fi

exec "$twostroke" sweep "$@"
