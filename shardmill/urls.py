"""Recognises URLs, and takes their secrets out of any text that is printed or stored.

A URL's secrets are its *login*, which is the user and the password, and its query. `urllib.parse`
cannot do this: people paste passwords with / or @ in them, which it takes for the host or path.
"""

import contextlib
import re

_SCHEME = r"[A-Za-z][A-Za-z0-9+]+://"
# Where a URL's host or login begins. `Path` turns the two slashes into one.
_START = r"\b(?:https?|s3a?|gs|s?ftp|hf):/+|://"
# A URL's start, and the rest of the line up to the next URL. A password may itself begin with //.
_URL = re.compile(rf"({_START})((?:[\w.-]*://)?.*?)(?={_START}|$)", re.IGNORECASE)
_HOST = re.compile(r"(?P<name>\[[\w:.%]*+\]?|[^:]*)(?::[\d.:-]*+)?")  # with a port, or a weight
_ADDRESS = re.compile(r"localhost|\d+(?:\.\d+){3}|\[.*")
_DOMAIN = re.compile(r"(?:[\w-]+\.)+[A-Za-z][\w-]+")
_HARMLESS_COLON = re.compile(r"[\w.-]+:(?:\d{1,5}[/:,.)]|\s)")
_HOST_AND_PATH = re.compile(r"@[\w.:-]++/")
_LATER_HOST = re.compile(rf"@(?:{_DOMAIN.pattern}|localhost|\d+(?:\.\d+){{3}})(?::\d|/)")
_WEB_QUERY = re.compile(r"(https?:/[^\s?#]*)(\S*)", re.IGNORECASE)
_QUERY = re.compile(r"()(\?(?!versionId=)[\w.%-]+=\S*)")  # any other ? may be a wildcard
# In a bucket a ? is part of a name or a glob, unless such a parameter follows it.
_SIGNATURE = re.compile(r"(?i)sig|token|key|secret|credential|pass|auth|x-amz|x-goog")
_PUNCTUATION = "'\"`.,:;)]}>"  # of the text around a URL
_WITHOUT_LOGINS = ("s3", "s3a", "gs", "gcs", "hf", "file")


def is_web_url(source: str) -> bool:
    return source.lower().startswith(("http://", "https://"))


def is_url(source: str) -> bool:
    return re.match(_SCHEME, source) is not None


def without_secrets(source: str) -> str:
    """Return the name under which a source is stored: a URL loses its login and its query."""
    if not is_url(source):
        return source
    scheme, _, address = source.partition("://")
    if _host_of(address) is None:
        return f"{scheme}://{_without_login(address)}"
    if is_web_url(source):
        address = re.split(r"[?#]", address)[0]
    return f"{scheme}://{re.sub(r'^[^/]*@', '', address)}"


def redact(text: str) -> str:
    """Take the secrets out of every URL in a text. If their end is in doubt, cut more."""
    if ":/" not in text:
        return text
    return "\n".join(map(_redact_line, text.split("\n")))


def redact_error(error: BaseException) -> None:
    """Take the secrets out of an exception, and out of those that a traceback shows with it."""
    errors: list[BaseException | None] = [error]
    seen = {id(None)}
    for each in errors:
        if each is None or id(each) in seen:
            continue
        seen.add(id(each))
        errors += [each.__cause__, each.__context__]
        errors += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        names = ["args", *(name for name, value in vars(each).items() if isinstance(value, str))]
        for name in (*names, "filename", "filename2", "strerror", "__notes__"):
            with contextlib.suppress(Exception):  # any class may be raised, a frozen one too
                value = getattr(each, name)
                if (clean := _redacted(value)) is not value:
                    setattr(each, name, clean)


def fault_of(location: str) -> str | None:
    """Return why using a URL would show its secrets or send them to the wrong host, or None."""
    if not is_url(location):
        if redact(location) == location:
            return None
        return f"{redact(location)} is neither a file nor a URL. Write a URL as https://host/path"
    scheme, _, address = location.partition("://")
    if not _has_clear_host(address):
        shown = f"{scheme}://{_without_login(address)}"
        if "@" not in address:
            return f"{shown} is not a valid URL: its port is not a number"
        return (
            "cannot tell where a URL's password ends. In it, percent-encode / as %2F, # as %23 "
            f"and ? as %3F, and write any @ but the one before the host as %40: {shown}"
        )
    stored, login = without_secrets(location), _authority(address).rpartition("@")[0]
    has_login = ":" in login and scheme.lower() in _WITHOUT_LOGINS
    query = _QUERY.search(stored)
    if has_login or (query and _SIGNATURE.search(re.sub("=[^&]*", "", query[0]))):
        return (
            f"{redact(stored)}: this kind of URL takes no password or signed query. Give the "
            "credentials in the environment, or a signed https:// link"
        )
    if any(redact(inner) != inner for inner in re.findall(r"://\S*", stored[len(scheme) + 3 :])):
        return f"{redact(stored)} holds another URL that has a password: give that URL by itself"
    return None


def _redacted(value: object) -> object:
    """Return a value without its secrets, or the same object if it has none."""
    if redact(text := str(value)) == text:
        return value
    if isinstance(value, list | tuple):
        return type(value)(map(_redacted, value))
    return redact(text)


def _redact_line(line: str) -> str:
    if not (first := _URL.search(line)):
        return line
    before, urls = line[: first.start()], line[first.start() :]
    urls = _URL.sub(lambda match: match[1] + _redact_login(match[2]), urls)
    for query in (_WEB_QUERY, _QUERY):
        urls = query.sub(lambda match: match[1] + _end_punctuation(match[2]), urls)
    return before + urls


def _redact_login(text: str) -> str:
    """Cut the login from what follows a URL's scheme, up to the next URL or the line's end."""
    end = _end_of_word(text, 0)
    host = _host_of(text[:end].rstrip(_PUNCTUATION)) or ""
    is_host = _ADDRESS.fullmatch(host) or _DOMAIN.fullmatch(host)
    if not is_host and _password_may_have_space(text):
        end = _end_of_word(text, text.rfind("@") + 1)
    closing = _end_punctuation(text[:end])
    return _without_login(text[: end - len(closing)]) + closing + text[end:]


def _password_may_have_space(text: str) -> bool:
    """Tell whether a password may continue after a space.

    A colon that reads as a port's or a sentence's counts only if a host and a path follow later.
    """
    if ":" not in text.partition("/")[0]:
        return False
    return not _HARMLESS_COLON.match(text) or bool(_HOST_AND_PATH.search(text))


def _without_login(address: str) -> str:
    """Cut the login from an address, which is what follows a URL's scheme."""
    if _has_clear_host(address):
        return address[_authority(address).rfind("@") + 1 :]
    login, at, rest = address.rpartition("@")
    if not at or "?" in login:  # it was cut short, or the last @ may be in its query
        return "..."
    return f"...@{re.split('[?#]', rest)[0]}"


def _has_clear_host(address: str) -> bool:
    """Tell whether the host is where URL parsers take it to be, and is no part of a password."""
    authority, host = _authority(address), _host_of(address)
    rest = address[len(authority) :]
    if host is None:
        return False
    if "@" not in rest or _ADDRESS.fullmatch(host) or (":" not in authority and rest[0] == "/"):
        return True
    return bool(_DOMAIN.fullmatch(host)) and not _LATER_HOST.search(rest)


def _authority(address: str) -> str:
    return re.split(r"[/?#]", address, maxsplit=1)[0]


def _host_of(address: str) -> str | None:
    """Return an address's host, or None if its port is not a number."""
    if address.startswith("arn:aws") and "@" not in _authority(address):  # an access point of S3
        return "arn"
    match = _HOST.fullmatch(_authority(address).rpartition("@")[2])
    return match["name"] if match else None


def _end_of_word(text: str, start: int) -> int:
    space = re.compile(r"\s").search(text, start)
    return space.start() if space else len(text)


def _end_punctuation(word: str) -> str:
    """Return the punctuation that a word ends with."""
    return word[len(word.rstrip(_PUNCTUATION)) :]
