"""Pipelines: their text and TOML forms, and running them."""
