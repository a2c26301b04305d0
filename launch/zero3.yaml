# DeepSpeed ZeRO stage 3, on GPUs or CPUs. Set the number of processes with --num_processes.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 3
  deepspeed_multinode_launcher: standard
num_processes: 2
