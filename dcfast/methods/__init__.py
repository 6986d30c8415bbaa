"""Self-supervised methods, and coloring as an add-on to them."""
