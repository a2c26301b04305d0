"""`train.exact`: a sum of the micro-batches' gradients that is the same wherever they were computed."""
