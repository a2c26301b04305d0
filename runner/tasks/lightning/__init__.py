"""Running a LightningModule as it is. Nothing here imports Lightning."""
