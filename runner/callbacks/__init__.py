"""The built-in callbacks. They report on a run, check it, and end one that hangs."""
