"""Pre-train an image encoder without labels, by Direct Coloring."""
