"""Watches many sources at once for events, and tells of them."""
