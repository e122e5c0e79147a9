"""Trains models."""

from tsm.training.optimizer import parameter_groups
from tsm.training.trainer import train

__all__ = ["parameter_groups", "train"]
