"""Finding bootstrap tokens in text.

There is one for each machine, so they cannot be listed for ever like the config's secrets. A whole
token is known by its shape, even if another process made it. A secret half that stands alone has
no shape, and is known only while it is among the latest that this process has made.
"""

import re
from base64 import b64decode
from collections import OrderedDict

_REMEMBERED = 20_000
_HALF = 16
_DECODED = 2**17  # decoding is slow, and a driver's message is clipped long before this

# A host name can have the same shape, but seldom has a digit there, or ends there.
_AFTER_AN_ID = re.compile(
    r"\.(?<=[a-z0-9]{6}\.)(?=[a-z]{0,15}[0-9])(?=[0-9]{0,15}[a-z])[a-z0-9]{16}(?![a-z0-9-]|\.[a-z])"
)
_WORD = re.compile(r"[a-z0-9]{16,}")
_LINE_BREAK = re.compile(r"\r?\n *|\\n")
_BASE64 = re.compile(rf"[A-Za-z0-9+/]{{22,}}+(?:(?:{_LINE_BREAK.pattern})[A-Za-z0-9+/]++)*+=*")

_latest: OrderedDict[str, None] = OrderedDict()


def register_token(secret_half: str) -> None:
    _latest[secret_half] = None
    if len(_latest) > _REMEMBERED:
        _latest.popitem(last=False)


def mask_tokens(text: str, mask: str) -> str:
    """A token's ID is public, and stays. Base64 that holds a token is masked whole."""
    if len(text) < _HALF:
        return text
    text = _AFTER_AN_ID.sub(f".{mask}", text)
    if _latest:
        text = _WORD.sub(lambda word: mask if _has_a_half(word[0]) else word[0], text)
    head = _BASE64.sub(lambda run: mask if _encodes_a_token(run[0]) else run[0], text[:_DECODED])
    return head + text[_DECODED:]


def _has_a_half(word: str) -> bool:
    """The secret may be joined to the end of an escape such as \\n or %2e."""
    return word[:_HALF] in _latest or word[-_HALF:] in _latest


def _encodes_a_token(run: str) -> bool:
    digits = _LINE_BREAK.sub("", run).rstrip("=")
    for start in range(4):  # its beginning may have been cut off
        part = digits[start:]
        decoded = b64decode(part + "A" * (-len(part) % 4)).decode("latin-1")
        if mask_tokens(decoded, "") != decoded:
            return True
    return False
