"""What a task is, and ready-made ones for the common ways of pairing a model with a loss."""

from runner.tasks.lightning.task import Lightning
from runner.tasks.ready_made import ModelLoss, Supervised, WholeGraph, accuracy

__all__ = ["Lightning", "ModelLoss", "Supervised", "WholeGraph", "accuracy"]
