"""One training loop for every task, on plain torch or on DeepSpeed."""
