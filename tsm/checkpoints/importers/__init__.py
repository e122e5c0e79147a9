"""Reads other TSM codebases' checkpoints: a module a codebase, and `convert` to finish the job."""
