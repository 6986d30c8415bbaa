"""Studies: a grid of settings, run over seeds and compared in one table."""
