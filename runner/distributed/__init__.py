"""The processes of a run, and the strategies that run a batch on them."""
