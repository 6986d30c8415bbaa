"""What every part needs of the machine: the cache, locks, processes, extras and errors."""
