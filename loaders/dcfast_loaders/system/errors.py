"""Faults in the user's data."""


class DataError(Exception):
    """A fault in the user's data, or a missing extra. The text is the whole message."""


class BadImageError(DataError):
    """One image cannot be read. Loaders name it and go on."""


class MissingExtraError(BadImageError):
    """An image needs a library that is not installed."""
