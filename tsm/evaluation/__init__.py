"""Scores a model on labelled videos, and reports on it."""
