"""Transformers and ConvNeXt against the peers. See docs/transformers.md."""
