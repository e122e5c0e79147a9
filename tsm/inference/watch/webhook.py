"""Posts lines to a URL, in order, from a thread of its own."""

import json
import logging
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any
from urllib.parse import unquote

import urllib3
from urllib3.exceptions import HTTPError, LocationParseError, MaxRetryError, ReadTimeoutError

from tsm.errors import ArgumentError
from tsm.inference.watch.tally import Tally

TIMEOUT_SECONDS = GRACE_SECONDS = 5
MAX_WAITING = 1000
RETRIES, FIRST_PAUSE_SECONDS, MAX_PAUSE_SECONDS = 20, 0.25, 4
BUSY = 429, 500, 502, 503
THREAD = "tsm-webhook"

# Their messages quote the URL's path, which is all the secret that many webhooks have.
for _name in "connection", "connectionpool", "poolmanager", "util.retry":
    logging.getLogger(f"urllib3.{_name}").addFilter(lambda record: record.threadName != THREAD)


class _GivenUp(Exception):
    pass


class Webhook:
    """A line that may have arrived is never sent again. One that is not confirmed is counted."""

    def __init__(self, url: str) -> None:
        try:
            parts = urllib3.util.parse_url(str(url))
        except LocationParseError:
            parts = urllib3.util.Url()
        if parts.scheme not in ("http", "https") or not parts.host:
            raise ArgumentError("webhook must be a URL that starts with http:// or https://")
        self._url = parts._replace(auth=None).url
        # A connection that is kept may be found closed once a line is out, which leaves a doubt.
        self._headers = {"Content-Type": "application/json", "Connection": "close"}
        if parts.auth:
            user, _, password = unquote(parts.auth, "latin-1").partition(":")
            self._headers |= urllib3.make_headers(basic_auth=f"{user}:{password}")
        self.undelivered, self._delivered = Tally("Lines that the webhook did not confirm"), 0
        self._lines: SimpleQueue[dict[str, Any] | None] = SimpleQueue()
        self._given_up = threading.Event()
        self._thread = threading.Thread(target=self._run, name=THREAD, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def post(self, line: dict[str, Any]) -> None:
        if self._lines.qsize() < MAX_WAITING:
            self._lines.put(dict(line))
        else:
            self.undelivered.add(f"{MAX_WAITING} were already waiting")

    def close(self, is_urgent: Callable[[], bool]) -> None:
        """Waits for a while, and unless `is_urgent`, for as long as lines get through."""
        self._lines.put(None)
        while self._thread.is_alive():
            delivered = self._delivered
            self._thread.join(GRACE_SECONDS)
            if is_urgent() or self._delivered == delivered:
                self._given_up.set()
        self.undelivered.tell(now=True)

    def _run(self) -> None:
        retries = _retries(self._given_up)
        with urllib3.PoolManager(timeout=urllib3.Timeout(TIMEOUT_SECONDS), retries=retries) as pool:
            for line in iter(self._lines.get, None):
                if failure := self._send(pool, line):
                    self.undelivered.add(failure)
                else:
                    self._delivered += 1

    def _send(self, pool: urllib3.PoolManager, line: dict[str, Any]) -> str | None:
        """What went wrong, in words of our own, as urllib3's hold the URL."""
        key = {"Idempotency-Key": f"{line['id']}-{line['type']}"} if "id" in line else {}
        options = {"body": json.dumps(line).encode(), "headers": self._headers | key}
        try:
            if self._given_up.is_set():
                raise _GivenUp
            reply = pool.urlopen("POST", self._url, False, preload_content=False, **options)
            reply.close()  # its body is of no use, and may have no end
            reply.release_conn()
        except _GivenUp:
            return "it had not taken them when the watch ended"
        except (HTTPError, OSError) as error:
            cause = error.reason if isinstance(error, MaxRetryError) else error
            if isinstance(cause, ReadTimeoutError):
                return f"it gave no answer in {TIMEOUT_SECONDS} seconds"
            return f"the connection failed ({type(cause).__name__})"
        return None if 200 <= reply.status < 300 else f"it answered with status {reply.status}"


def _retries(given_up: threading.Event) -> urllib3.Retry:
    class Retry(urllib3.Retry):
        def sleep(self, response: object = None) -> None:
            if given_up.wait(self.get_backoff_time()):
                raise _GivenUp

    return Retry(
        total=RETRIES,
        read=0,
        other=0,
        allowed_methods=["POST"],
        status_forcelist=BUSY,
        raise_on_status=False,
        respect_retry_after_header=False,
        backoff_factor=FIRST_PAUSE_SECONDS,
        backoff_max=MAX_PAUSE_SECONDS,
    )
