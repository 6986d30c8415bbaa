"""How one file becomes pixels: the pixel format, decoding, and a reader for each library."""
