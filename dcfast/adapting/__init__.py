"""Whitening and coloring in closed form, which is ours and not the paper's."""
