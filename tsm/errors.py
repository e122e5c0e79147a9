"""The errors that a user can cause. Each message names the cause and, if there is one, the cure."""


class TSMError(Exception):
    """Base of every error that a user can cause."""


class ArgumentError(TSMError, ValueError):
    """An argument or a setting has a wrong value."""


class ArgumentTypeError(TSMError, TypeError):
    """An argument has a wrong type."""


class VideoError(TSMError):
    """A video is missing or cannot be decoded."""
