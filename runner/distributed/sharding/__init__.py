"""Where the weights and the optimizers' state live, and how they are stepped, saved and loaded."""
