"""Weights that other programs wrote: their files, their configurations, and the encoder in them."""
