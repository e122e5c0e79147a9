"""What a `DATA` lists: class folders, tables, benchmarks' files or prepared data."""
