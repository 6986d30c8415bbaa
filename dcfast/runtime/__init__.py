"""The process around a run: its ranks, seeds, signals and console."""
