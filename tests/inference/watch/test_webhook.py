import base64
import logging

import pytest

from tests.inference.watch.rig import Receiver, colour_recognizer, wait_for, write_shades
from tsm.errors import ArgumentError
from tsm.inference.watch import webhook
from tsm.inference.watch.webhook import Webhook

LINES = [{"id": str(number), "type": "start"} for number in range(3)]


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(webhook, "MAX_PAUSE_SECONDS", 0.001)


def posted(url, lines=LINES):
    (hook := Webhook(url)).start()
    for line in lines:
        hook.post(line)
    hook.close(lambda: False)
    return hook.undelivered.count


@pytest.mark.parametrize(
    ("answers", "received", "cause"),
    [
        ([503, 429, 204, 500], LINES, None),
        ([404], LINES[1:], "status 404"),
        ([307], LINES[1:], "status 307"),
        ([503] * 21, LINES[1:], "status 503"),
        (["hang up"], LINES, "the connection failed"),
    ],
)
def test_a_line_arrives_once_or_is_counted(answers, received, cause, capsys):
    with Receiver(*answers).start() as receiver:
        assert posted(receiver.url) == bool(cause)
    assert receiver.lines == received
    assert cause in capsys.readouterr().err if cause else not capsys.readouterr().err


def test_a_receiver_that_hangs_is_not_sent_the_line_again(monkeypatch, capsys):
    monkeypatch.setattr(webhook, "TIMEOUT_SECONDS", 0.2)
    with Receiver("hang").start() as receiver:
        assert posted(receiver.url, LINES[:1]) == 1
        wait_for(lambda: receiver.lines)
    assert receiver.lines == LINES[:1] and "no answer" in capsys.readouterr().err


def test_a_dead_receiver_holds_up_nothing_and_every_line_is_counted(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(webhook, "RETRIES", 10**6)
    monkeypatch.setattr(webhook, "MAX_WAITING", 2)
    monkeypatch.setattr(webhook, "GRACE_SECONDS", 0.05)
    with Receiver() as receiver:
        watch = colour_recognizer().watch(
            write_shades(tmp_path / "v.mp4", "rb"), webhook=receiver.url
        )
        assert len(list(watch)) == watch.undelivered == 6
    first, last = capsys.readouterr().err.splitlines()
    assert "2 were already waiting" in first and "6 so far" in last


def test_the_secrets_of_the_url_are_sent_and_never_shown(capsys, caplog):
    caplog.set_level(logging.DEBUG)
    with Receiver(503).start() as receiver:
        url = f"{receiver.url.replace('//', '//me:hunter2%40@')}/hunter2?key=hunter2"
        assert posted(url, LINES[:1]) == 0
        receiver.kill()
        assert posted(url, LINES[:1]) == 1
    path, headers = receiver.requests[-1]
    assert path == "/hunter2?key=hunter2" and headers["Idempotency-Key"] == "0-start"
    assert base64.b64decode(headers["Authorization"].split()[1]) == b"me:hunter2@"
    assert "hunter2" not in capsys.readouterr().err + caplog.text


@pytest.mark.parametrize(("login", "sent"), [("token", b"token:"), ("me%3Ap%3Aw", b"me:p:w")])
def test_a_login_may_lack_a_password_or_come_whole_from_a_variable(login, sent):
    with Receiver().start() as receiver:
        assert posted(receiver.url.replace("//", f"//{login}@"), LINES[:1]) == 0
    assert base64.b64decode(receiver.requests[-1][1]["Authorization"].split()[1]) == sent


@pytest.mark.parametrize("url", ["", "hunter2", "ftp://a/hunter2", "http://", "http://a:hunter2/"])
def test_a_wrong_url_is_refused_unquoted(url):
    with pytest.raises(
        ArgumentError, match=r"^webhook must be a URL that starts with http\S+ or \S+$"
    ):
        Webhook(url)
