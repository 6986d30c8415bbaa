"""The networks: encoders and their taps, heads, and the VAE."""
