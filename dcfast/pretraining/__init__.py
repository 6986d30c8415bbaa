"""One pre-training run: its wiring, its task, and what watches and scores it."""
