"""`lockstep replay`: one step of a run, made again and looked into. The run folder is only read."""
