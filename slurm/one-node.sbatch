#!/bin/bash
#SBATCH --nodes=1
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=4
#SBATCH --time=12:00:00
#SBATCH --signal=B:USR1@180
#SBATCH --open-mode=append
#SBATCH --requeue

# Usage: sbatch [options] one-node.sbatch CONFIG [key=value ...]
# Options on sbatch's command line win over those above: with --gres, give --cpus-per-task and --mem to match.
# Load modules or activate an environment here.
exec lockstep job "$@"
