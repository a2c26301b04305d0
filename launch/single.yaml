# One process on one device: the first GPU, else the CPU.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_processes: 1
