"""The target stage: train the VAEs, and take E from their latents."""
