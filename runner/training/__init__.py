"""The parts that the loop calls: the update, the evaluation, and the agreement between processes."""
