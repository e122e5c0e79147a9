"""Reads exact frames from files, folders and live sources."""
