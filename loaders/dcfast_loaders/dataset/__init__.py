"""A split, the stores that hold its images, and measuring them."""
