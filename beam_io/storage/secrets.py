"""Finding credentials, and keeping them out of names, messages and manifests."""

import re
from collections.abc import Iterator, Mapping
from urllib.parse import quote, unquote

from beam_io.values import digest

DATA_SUFFIX = re.compile(r"\.(nc[34]?|cdf|netcdf|h5|hdf5?|he5|h5ad|gri?b2?)(\.gz)?$", re.IGNORECASE)
_SUSPECT_NAME = re.compile(
    r"token|sig|key|auth|secret|pass|cred|session|expire|policy|jwt|^x-(amz|goog)-|^s[a-z]{1,2}$",
    re.IGNORECASE,
)
"""The names of query fields whose values are not shown. Hiding too much costs nothing there."""
_SECRET_NAME = (
    r"(?:[\w.-]*(?:key|secret|passw(?:or)?d|passphrase|pwd|token|auth|authorization|cookies?"
    r"|credentials?|signature|jwt|sess(?:ion)?[_-]?id)|session|sig|sid)"
)
"""The names of options, headers and parameters that are credentials."""
_PATH_SECRET = re.compile(
    rf";{_SECRET_NAME}=(?P<value>[^;/?#&\s]*)|/\((?-i:[A-Z]\([\w-]+\))+\)(?=/)", re.IGNORECASE
)
"""Java's servers put a session in the path as `;jsessionid=ID`, and ASP.NET as `/(S(ID))`."""
_QUERY_SECRET = re.compile(rf"([?&]{_SECRET_NAME})=([^&#]*)", re.IGNORECASE)
_URL = re.compile(r"\b[a-z][a-z0-9+]*://[^\s'\"<>]+", re.IGNORECASE)
_USER_IN_TEXT = re.compile(r"://[\w.%@-]+:(?!\d+\b|[\s:])[^/\n]*@")
"""A user and password in a message, even with a space or a quote at which `_URL` would end."""
_WEB = r"(https?|abfss?|az)://"
_BROKEN_PASSWORD = re.compile(
    r"://(?:[^/?#\[]*@)?[^/?#:@\[]*:(?!:|\d*[/?#])[^/?#@]*[/?#](?:(?!://).)*@"
)
"""A password that holds /, ? or #. What then stands in the place of a port is no number."""
_DOUBTFUL_PASSWORD = re.compile(
    r"://(?!localhost\b)(?:[\w-]*:\d*|[^/?#:]*:[^/?#]*@[^/?#.:]*)[/?#].*@(?=[\w-]+[.:][\w.:-]+/)"
)
"""What may be such a password, or else a valid URL with no domain and an @ in its path."""
_NO_TOKENS = ("anon", "browser", "cache", "cloud", "google_default")
"""gcsfs's words for where to find a token."""
_SHORTEST = 6


def redact(url: str) -> str:
    """Returns the URL without its user, password, session, fragment or query values.

    A query value that is a file name stays. One whose name does not look like a credential's
    becomes a short digest, so that URLs which differ only there keep different names.
    """
    return without_parameters(fixed_name(_BROKEN_PASSWORD.sub("://", url)))


def fixed_name(url: str) -> str:
    """Does the part of `redact` that must never change, since caches know their entries by it."""
    url = re.sub(r"://[^/?#]*@", "://", url)
    if not re.search(rf"\b{_WEB}", url, re.IGNORECASE):
        return url
    address, _, query = url.partition("#")[0].partition("?")
    return f"{address}?{'&'.join(map(_redact_field, query.split('&')))}" if query else address


def _redact_field(field: str) -> str:
    name, equals, value = field.partition("=")
    if not equals:
        return "***"
    if _SUSPECT_NAME.search(name):
        return f"{name}=***"
    hidden = value == "***" or re.fullmatch(r"~[0-9a-f]{10}", value)
    return field if hidden or DATA_SUFFIX.search(value) else f"{name}=~{digest(value)[:10]}"


def without_parameters(name: str) -> str:
    """Hides the credentials in a URL's path and query, whatever its scheme."""
    return _QUERY_SECRET.sub(r"\1=***", without_session(name)) if "://" in name else name


def without_session(url: str) -> str:
    return _PATH_SECRET.sub("", url)


def redact_if_in_doubt(url: str) -> str:
    """Redacts a URL that has not been seen to work, and so may have a mistyped password."""
    return redact(_DOUBTFUL_PASSWORD.sub("://***@", _BROKEN_PASSWORD.sub("://", url)))


def has_broken_password(url: str) -> bool:
    return "@" in url and _BROKEN_PASSWORD.search(url) is not None


def without_hidden(name: str) -> str:
    """Takes a URL that `redact` gave, and drops the query fields whose values it hid."""
    address, _, query = name.partition("?")
    if not re.match(_WEB, name, re.IGNORECASE) and "=***" not in query:
        return name
    kept = [f for f in query.split("&") if f and not re.search(r"(\*{3}|=~[0-9a-f]{10})$", f)]
    return f"{address}?{'&'.join(kept)}" if kept else address


def is_secret_url(url: str) -> bool:
    """Says whether it is a URL with a password, a session, or a field named like a credential."""
    if "://" not in url or not re.match(r"@?(\w+::)*[\w+]+://", url):
        return False
    # Over HTTP a user alone is a token. In Azure it is the container.
    if re.search(r"://[^/?#\s]*:[^/?#]+@|\bhttps?://[^/?#\s]+@", url) or has_broken_password(url):
        return True
    values = [found["value"] or found[0] for found in _PATH_SECRET.finditer(url)]
    values += [value for _, value in _QUERY_SECRET.findall(url)]
    return any(len(value) >= _SHORTEST and not DATA_SUFFIX.search(value) for value in values)


def secret_options(options: object) -> Iterator[str]:
    """Yields the names of the storage options and headers, at any depth, that hold a credential."""
    for name, value in _pairs(options):
        if not value or isinstance(value, bool):
            continue
        if name == "token" and isinstance(value, str) and _names_a_token(value):
            continue
        # Azure's connection strings are lists of name=value.
        inside = isinstance(value, str) and _PATH_SECRET.search(f";{value}")
        if inside or re.fullmatch(_SECRET_NAME, name, re.IGNORECASE):
            yield name
        else:
            yield from secret_options(value)


def _pairs(options: object) -> list[tuple[str, object]]:
    if isinstance(options, Mapping):
        return [(str(name), value) for name, value in options.items()]
    listed = options if isinstance(options, list | tuple) else ()
    return [(str(p[0]), p[1]) for p in listed if isinstance(p, list | tuple) and len(p) == 2]


def _names_a_token(value: str) -> bool:
    """Says whether gcsfs's `token` only tells where a token is, and so is no secret."""
    return value in _NO_TOKENS or value.endswith(".json") or value.startswith(("/", "~", "./"))


def scrub(text: str, url: str = "", options: Mapping[str, object] | None = None) -> str:
    """Returns a message without the credentials of `url`, of `options` or of any URL it quotes."""
    for user in _users(url):
        text = text.replace(f"{user}@", "")
    text = _URL.sub(lambda match: redact(match[0]), _USER_IN_TEXT.sub("://", text))
    known = {*_in_url(url), *_strings(options or {})}
    spellings = {spell(secret) for secret in known for spell in (str, unquote, _quoted)}
    for secret in sorted(spellings, key=len, reverse=True):
        if len(secret) >= _SHORTEST:
            text = text.replace(secret, "***")
    return text


def _quoted(text: str) -> str:
    return quote(text, safe="", errors="replace")


def _users(url: str) -> list[str]:
    """Returns each `user:password` in the URL."""
    patterns = (_BROKEN_PASSWORD, _DOUBTFUL_PASSWORD, re.compile(r"://[^/?#]+@"))
    return [found[0][3:-1] for pattern in patterns for found in pattern.finditer(url)]


def _in_url(url: str) -> Iterator[str]:
    """Yields the parts of a URL that may be secret."""
    values = re.findall(r"[?&](?:[^=&]*=)?([^&#]+)", url)
    yield from (value for value in values if not DATA_SUFFIX.search(value))
    yield from (found["value"] or found[0] for found in _PATH_SECRET.finditer(url))
    for user in _users(url):
        password = user.split(":", 1)[-1]
        # A library that takes the start of a password for the host quotes only that.
        yield from (password, re.split("[/?#]", user)[0], *re.split("[/?#@]", password))


def _strings(value: object) -> Iterator[str]:
    """Yields the strings in storage options that may be secret."""
    if isinstance(value, str):
        yield value
        yield from value.split()[1:]  # "Bearer TOKEN"
        yield from (found["value"] or "" for found in _PATH_SECRET.finditer(f";{value}"))
    elif isinstance(value, Mapping):
        for key, item in value.items():
            if "endpoint" not in str(key):
                yield from _strings(item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _strings(item)
