"""The files of a stage. Each says what made it, is written whole or not at all, and is checked."""
