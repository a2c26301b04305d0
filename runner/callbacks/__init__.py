"""Built-in callbacks: everything that watches a run without being part of its arithmetic."""
