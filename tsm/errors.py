"""The errors that a user can cause. Each message names the cause and, if there is one, the cure."""

import re
import signal

# A URL that has been through `Path` has lost a slash.
_START = r"(?i:\b(?:https?|rt[a-z]+|srt|tcp|udp|\w\w+(?=://)):[/\\]+)"
# A password as people type it may hold any character, so it reaches to the last @.
_LOGIN = re.compile(rf"({_START})(?:[^\s/:]*:(?:(?!\s\S*?{_START}).)*|[^\s/]*)@")
_URL = re.compile(rf"{_START}\S*[^\s:,'\"]")
_VALUE = re.compile(r"(?<==)[^&]+|(?<=\?)[^=&]+(?=&|$)")


def masked(text: str) -> str:
    """Hides the login and the parameters' values of each URL in `text`."""
    return _URL.sub(lambda url: _VALUE.sub("***", url[0]), _LOGIN.sub(r"\1***@", text))


class TSMError(Exception):
    """Base of every error that a user can cause."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(masked(arg) if isinstance(arg, str) else arg for arg in args))


class ArgumentError(TSMError, ValueError):
    """An argument or a setting has a wrong value."""


class ArgumentTypeError(TSMError, TypeError):
    """An argument has a wrong type."""


class VideoError(TSMError):
    """A video is missing or cannot be decoded."""


class Stopped(Exception):
    """A signal to stop, which was put off until now. Its argument is the signal's number."""

    def as_exit(self) -> BaseException:
        (number,) = self.args
        return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
