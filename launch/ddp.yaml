# Several processes: DDP, unless the config names a strategy. Set their number with --num_processes.
# MULTI_GPU is right for CPUs too: with MULTI_CPU, accelerate starts a single process.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 2
