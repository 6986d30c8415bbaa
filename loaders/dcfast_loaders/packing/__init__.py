"""Packed data: FFCV files, and a manifest that says what they hold."""
