"""The files of labelling tools and of benchmarks with intervals: a module a format."""
