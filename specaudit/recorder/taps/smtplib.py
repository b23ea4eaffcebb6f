"""Taps smtplib at `DATA`, which is when a mail is sent. The login is never seen."""

import re
import smtplib
from email import message_from_bytes
from functools import partial
from time import sleep
from typing import Any

from specaudit.recorder import seam
from specaudit.recorder.exchange import LiveExchange, in_memory, seconds
from specaudit.recorder.messages import Description, describe_mail
from specaudit.recorder.taps import around, before

# Kept on a connection, from one of its methods to the next.
_SERVER = "_specaudit_server"
_RECIPIENTS = "_specaudit_recipients"
_ACCEPTED = 250
_QUEUE_ID = re.compile(rb"(?:queued as |id=|^Ok )([\w.-]{6,})")
_RESET = "[Errno 104] Connection reset by peer"
_REASONS = {"refuse": seam.REFUSAL, "timeout": "timed out", "reset": _RESET, "gateway": _RESET}


@before("smtplib:SMTP.connect")
def _connect(smtp: Any, /, host: Any = "localhost", port: Any = 0, *_: Any, **__: Any) -> None:
    name, _colon, suffix = host.rpartition(":") if host.count(":") == 1 else (host, "", "")
    number = str(port or suffix or smtp.default_port)
    vars(smtp)[_SERVER] = name, int(number) if number.isdecimal() else None


@before("smtplib:SMTP.mail")
def _mail(smtp: Any, /, *_: Any, **__: Any) -> None:
    vars(smtp)[_RECIPIENTS] = []


@before("smtplib:SMTP.rcpt")
def _recipient(smtp: Any, /, recip: Any, *_: Any, **__: Any) -> None:
    vars(smtp).setdefault(_RECIPIENTS, []).append(str(recip))


@around("smtplib:SMTP.data")
def _data(original: Any, smtp: Any, msg: Any) -> Any:
    errors = {kind: partial(_hang_up, smtp, why) for kind, why in _REASONS.items()}
    # An `SMTPDataError` means that the server would not take the text.
    with LiveExchange(partial(_describe, smtp, msg), errors, smtplib.SMTPDataError) as exchange:
        is_down = exchange.turn_away()
        status, text = (451, b"4.3.0 Try again later") if is_down else original(smtp, msg)
    exchange.answered(status, (), unsent=status != _ACCEPTED)
    queue_id = _QUEUE_ID.search(text)
    exchange.finish(b'{"id": "%b"}' % queue_id[1] if queue_id else b"")
    if exchange.is_held:
        sleep(exchange.strike())
    return status, text


def _describe(smtp: Any, content: Any) -> Description:
    host, port = vars(smtp).get(_SERVER) or (smtp._host, None)
    # The date, the Message-ID and the parts' boundaries are made afresh for a second sending.
    message = message_from_bytes(in_memory(content) or b"")
    parts = (part.get_payload(decode=True) for part in message.walk())
    text = b"\n".join(part for part in parts if isinstance(part, bytes))
    fields = [
        ("to", ",".join(sorted(vars(smtp).get(_RECIPIENTS, ())))),
        ("subject", str(message.get("Subject", ""))),
        ("text", text.decode(errors="surrogateescape")),
    ]
    return describe_mail(host, fields, port=port, timeout=seconds(smtp.timeout))


def _hang_up(smtp: Any, why: str) -> BaseException:
    smtp.close()
    return smtplib.SMTPServerDisconnected(f"Connection unexpectedly closed: {why}")
