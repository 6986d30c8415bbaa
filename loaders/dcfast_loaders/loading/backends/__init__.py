"""The four loaders. DALI's and FFCV's modules import their extras, so nothing is imported here."""
