"""`train.exact`: strategies that add the micro-batches' gradients in one order, wherever they were computed."""
