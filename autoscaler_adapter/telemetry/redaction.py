"""What counts as a secret, and how it is kept out of the text that leaves the process."""

import json
import re
import threading
from collections.abc import Iterator
from enum import Enum
from urllib.parse import quote, unquote

from autoscaler_adapter.telemetry.tokens import mask_tokens

MASK = "***"
# Redacting "1" or "no" wherever it occurs would garble every message, and protect nothing.
_SHORTEST_SECRET = 4

# Fields of log lines and JSON output that hold a name or a fixed value, which programs match on.
_NAME_KEYS = frozenset(
    """action actor check cluster kind leader level machine method name node outcome phase pool
    providerID replica severity subject successor type verb
    at since startedAt lastRefreshAt dsChecksum csChecksum minSource maxSource""".split()  # noqa: SIM905
)
# A line that is made of these words and of options gives nothing away. Any other line might: a
# password can stand on a line of its own, and look like any word.
_SCRIPT_WORDS = frozenset(
    """if then elif else fi for while until do done case esac in break continue return exit true
    false set shift wait sleep echo sudo reboot sync errexit nounset pipefail apt apt-get apk dnf
    yum zypper add install update upgrade clean autoremove systemctl daemon-reload enable start
    restart stop swapoff sysctl curl containerd docker kubeadm kubectl kubelet
    - --- ; ;; & && | || { } ( ) [ ] \\""".split()  # noqa: SIM905
)
_OPTION_OR_COUNT = re.compile(r"--?[a-z][a-z-]*|\d{1,3}")
_SCRIPT_HEADING = re.compile(r"#! ?/[\w/]+( [a-z-]+)?|#cloud-config|[a-z_]+:( \|| true| false)?")

_SECRET_NAME = r"(?:token|secret|passw(?:or)?d|pass|(?:access|api|auth|certificate|private).?key)"
_VALUE = r"""(?:'([^'\n]+)'|"([^"$\n][^"\n]*)"|(?!(?:true|false|null)\b)([^\s'"$][^\s'";]*))"""
_SECRETS_IN_A_LINE = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"""{_SECRET_NAME}["']?[ \t]*[=:][ \t]*{_VALUE}""",
        rf"(?:--[a-z-]{{0,30}}{_SECRET_NAME}|bearer)[ \t]+(?!-){_VALUE}",
        r"://[^\s:/@]*:([^\s/@$][^\s/@]*)@",
        r"""\b\w+:([^\s'"$][^\s'"]{0,200})["']?[ \t]*\|[ \t]*(?:sudo )?chpasswd""",
        r"(?<![a-z\d])(?=[a-z]*\d)(?=\d*[a-z])([a-z\d]{16,})",
    )
]

_secrets: tuple[str, ...] = ()
_adding = threading.Lock()  # a reload parses in a thread


def register_secret(secret: str) -> None:
    """Redact `secret` and its secret parts from now on, also as JSON, Python and URLs spell it."""
    global _secrets  # noqa: PLW0603 - one list for the process, as there is one log
    forms = {
        form
        for part in {secret, *_secret_parts(secret)}
        if len(part) >= _SHORTEST_SECRET
        for form in (part, json.dumps(part)[1:-1], repr(part)[1:-1], unquote(part), _quoted(part))
        if len(form) >= _SHORTEST_SECRET
    }
    with _adding:
        if new := forms.difference(_secrets):
            _secrets = tuple(sorted([*_secrets, *new], key=len, reverse=True))


def redact(text: str) -> str:
    """For free text. A name or a fixed value must stay as it is: see `redact_field`."""
    for secret in _secrets:
        text = text.replace(secret, MASK)
    return mask_tokens(text, MASK)


def redact_field(key: str, value: object) -> str:
    """A field of a log line or of a command's output, redacted if it is free text."""
    return str(value) if key in _NAME_KEYS or isinstance(value, Enum) else redact(str(value))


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


def _secret_parts(secret: str) -> Iterator[str]:
    """A program may print one line of a script, or only the token that is in that line."""
    lines = [line.strip() for line in secret.strip().splitlines()]
    for line in lines:
        if len(lines) == 1 or not _is_ordinary(line):
            yield line
            for pattern in _SECRETS_IN_A_LINE:
                yield from ("".join(match.groups("")) for match in pattern.finditer(line))


def _is_ordinary(line: str) -> bool:
    first, *rest = line.replace(";", " ; ").split() or ["true"]
    return bool(_SCRIPT_HEADING.fullmatch(line)) or (
        first in _SCRIPT_WORDS
        and all(word in _SCRIPT_WORDS or _OPTION_OR_COUNT.fullmatch(word) for word in rest)
    )


def _quoted(text: str) -> str:
    return quote(text, safe="", errors="replace")
