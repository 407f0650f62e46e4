"""Logs, and the redaction of secrets in all text that leaves the process."""

import json
import logging
import sys
import threading
from urllib.parse import quote, unquote

import structlog
from structlog.typing import EventDict, Processor, WrappedLogger

from autoscaler_adapter.util.text import printable

log = structlog.get_logger()

MASK = "***"
# Redacting "1" or "no" wherever it occurs would garble every message, and protect nothing.
_SHORTEST_SECRET = 4

_secrets: tuple[str, ...] = ()
_adding = threading.Lock()  # a reload parses in a thread


def register_secret(secret: str) -> None:
    """Redact `secret` from now on, also line by line and as JSON, Python and URLs spell it."""
    global _secrets  # noqa: PLW0603 - one list for the process, as there is one log
    forms = {secret, json.dumps(secret)[1:-1], repr(secret)[1:-1], unquote(secret)}
    forms |= {quote(secret, safe="", errors="replace"), *map(str.strip, secret.splitlines())}
    with _adding:
        if new := {form for form in forms if len(form) >= _SHORTEST_SECRET}.difference(_secrets):
            _secrets = tuple(sorted([*_secrets, *new], key=len, reverse=True))


def redact(text: str) -> str:
    for secret in _secrets:
        text = text.replace(secret, MASK)
    return text


def redact_tail(text: str) -> str:
    """Redact text that has lost its start, and so may begin in the middle of a secret."""
    rest = 0
    for secret in _secrets:
        at = -1
        while text and (at := secret.find(text[:_SHORTEST_SECRET], at + 1)) >= 0:
            if text.startswith(secret[at:]):
                rest = max(rest, len(secret) - at)
                break
    return (MASK if rest else "") + redact(text[rest:])


def _sanitize(_logger: WrappedLogger, _level: str, event: EventDict) -> EventDict:
    for key, value in event.items():
        if key == "exception":
            event[key] = "\n".join(map(printable, redact(value).split("\n")))
        elif not isinstance(value, int | float | None):
            event[key] = printable(redact(str(value)))
    return event


def configure_logging(level: int = logging.INFO) -> None:
    """Log to standard error: readable on a terminal, JSON otherwise."""
    terminal = sys.stderr.isatty()
    processors: list[Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.format_exc_info,
        _sanitize,
        structlog.processors.TimeStamper(fmt="%H:%M:%S" if terminal else "iso", utc=not terminal),
        structlog.dev.ConsoleRenderer(
            sort_keys=False, exception_formatter=structlog.dev.plain_traceback
        )
        if terminal
        else structlog.processors.JSONRenderer(),
    ]
    structlog.configure(
        processors=processors,
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )
    # Libraries log through the standard module, and their lines need redacting too.
    handler = logging.StreamHandler()
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            processors=[structlog.stdlib.ProcessorFormatter.remove_processors_meta, *processors]
        )
    )
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(capture=True)
