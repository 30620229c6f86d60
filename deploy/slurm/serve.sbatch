#!/usr/bin/env bash
# Serve a model on several nodes:
#
#     sbatch --nodes=3 --gpus-per-node=8 --cpus-per-task=32 --mem=256G deploy/slurm/serve.sbatch MODEL --prefill 1 --decode 2
#
# Unless it is asked for more, Slurm may give a node one CPU and that CPU's share of memory.
# --prefill and --decode count nodes. Any other flag of `twostroke serve` may follow. Submit it where `twostroke` is on
# the PATH, or set TWOSTROKE to that program. The URL appears in twostroke-JOB.out. See docs/deploy.md.
#
#SBATCH --job-name=twostroke
#SBATCH --output=twostroke-%j.out
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --no-kill
#SBATCH --signal=B:TERM@60
set -euo pipefail

if (($# == 0)); then
    echo "usage: sbatch [--nodes=N] serve.sbatch MODEL [--prefill NODES] [--decode NODES] [flags]" >&2
    exit 2
fi
if ! twostroke=$(PATH=$PATH:$PWD/.venv/bin command -v "${TWOSTROKE:-twostroke}"); then
    echo "cannot find ${TWOSTROKE:-twostroke}: activate its environment before sbatch, or set TWOSTROKE to its path" >&2
    exit 2
fi

exec "$twostroke" serve --slurm "$@"
