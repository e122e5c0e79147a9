"""The files that hold a trained model."""
