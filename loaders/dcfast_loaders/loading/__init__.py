"""From a split to batches: the order, the views, and the loaders."""
