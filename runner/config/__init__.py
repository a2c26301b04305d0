"""The config: its schema, its text form, and the code it names. Nothing here imports torch."""
