"""The whole method in a few minutes, on two cores and with no network."""
