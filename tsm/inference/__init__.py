"""Puts a trained model to use."""

from tsm.inference.recognizer import load

__all__ = ["load"]
