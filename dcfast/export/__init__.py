"""Writing an encoder in the formats of other libraries, which open it without dcfast."""
