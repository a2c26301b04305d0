"""How the gradients of a batch's micro-batches are added up over the processes."""
