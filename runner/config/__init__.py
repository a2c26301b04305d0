"""The config: its schema, its text form, and the code that it names. Nothing here imports torch."""
