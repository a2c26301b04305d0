# FSDP2, on GPUs or CPUs. Set the number of processes with --num_processes.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
num_processes: 2
