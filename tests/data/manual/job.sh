#!/bin/bash
#SBATCH --nodes=2
head=$(scontrol show hostnames | head -n 1)
srun torchrun --nnodes=2 --master-addr=$head --node-rank=$SLURM_NODEID train.py
