"""What every part needs of the machine: the cache, files, memory, processes and errors."""
