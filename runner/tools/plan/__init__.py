"""`lockstep plan`: what one rank of a large run would need, found without a GPU and without the weights."""
