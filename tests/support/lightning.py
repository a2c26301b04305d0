"""Training a LightningModule with Lightning itself."""

import warnings


def fit_with_lightning(package, module, datamodule=None, loaders=(), **options):
    options = {
        "logger": False,
        "enable_checkpointing": False,
        "num_sanity_val_steps": 0,
        "accelerator": "cpu",
    } | options
    with warnings.catch_warnings(action="ignore"):
        trainer = package.Trainer(enable_progress_bar=False, enable_model_summary=False, **options)
        trainer.fit(module, *loaders, datamodule=datamodule)
    return trainer
