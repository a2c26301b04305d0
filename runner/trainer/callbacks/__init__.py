"""The built-in callbacks. They report on a run, and end one that hangs. They take no part in its arithmetic."""
