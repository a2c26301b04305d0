"""What accelerate and a DeepSpeed JSON were told, in the config's terms. Nothing here imports torch."""
