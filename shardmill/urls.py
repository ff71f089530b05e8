"""What a URL is, and what it may show of itself."""

import re


def is_web_url(source: str) -> bool:
    return source.lower().startswith(("http://", "https://"))


def is_url(source: str) -> bool:
    return re.match(r"[A-Za-z][A-Za-z0-9+]+://", source) is not None


def without_secrets(source: str) -> str:
    """Drop a URL's user, password and query. Any other source comes back as it is."""
    if not is_url(source):
        return source
    if is_web_url(source):
        source = re.split(r"[?#]", source)[0]
    return re.sub(r"^(\w+://)[^/]*@", r"\1", source)
