"""From a config to the parts of a run: check it, claim the folder, build the parts and restore them."""
