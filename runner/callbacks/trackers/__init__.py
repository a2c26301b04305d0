"""Where logged lines go besides metrics.jsonl."""
