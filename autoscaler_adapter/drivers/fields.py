"""Field types that only drivers' settings use."""

import re
from typing import Annotated

from pydantic import AfterValidator


def _url(text: str) -> str:
    if not re.fullmatch(r"https?://[^\s/]\S*", text):
        raise ValueError(f"{text!r} is not a URL; write it like https://HOST/PATH")
    return text.rstrip("/")


Url = Annotated[str, AfterValidator(_url)]
"""An HTTP or HTTPS URL, without a slash at its end."""
