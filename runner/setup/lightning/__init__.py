"""Setting a LightningModule up: its Trainer's settings, its loaders, its optimizers and its callbacks."""
