#!/bin/bash
#SBATCH --nodes=2
#SBATCH --gres=gpu:2
#SBATCH --cpus-per-task=4
#SBATCH --time=12:00:00
#SBATCH --signal=B:USR1@180
#SBATCH --open-mode=append
#SBATCH --requeue

# Usage: sbatch [options] many-nodes.sbatch CONFIG [key=value ...]
# Options on sbatch's command line win over those above: with --gres, give --cpus-per-task and --mem to match.
# Load modules or activate an environment here.
exec lockstep job "$@"
