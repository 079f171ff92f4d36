"""What a service said when it refused a request, and what helps against that."""

import html
import re
from collections.abc import Iterable

ARCHIVED = "Restore it from the archive, wait until that has finished, and run the job again."
REDIRECT_LOOP = (
    "A login that is refused looks like this. Give the user and password in ~/.netrc, with "
    'storage_options={"client_kwargs": {"trust_env": True}}, or check the address.'
)
_REMEDIES = {
    r"requester.pays|UserProjectMissing": (
        "Whoever asks pays for this bucket. To agree, give credentials and "
        'storage_options={"requester_pays": True}, or in GCS the project to bill in place of True.'
    ),
    r"InvalidObjectState|BlobArchived": ARCHIVED,
    r"XAmzContentSHA256Mismatch|MissingContentLength|x-amz-(sdk-)?checksum|x-amz-trailer"
    r"|aws-chunked|PAYLOAD-TRAILER": (
        "This store may not know the checksums that botocore adds. Turn them off with "
        'storage_options={"config_kwargs": {"request_checksum_calculation": "when_required"}}.'
    ),
    # Amazon tells only an anonymous caller that a bucket is of this kind.
    r"AccessDenied: Access Denied": (
        "Give the workers' credentials access, or pass storage_options: "
        '{"anon": True} for a public bucket, {"requester_pays": True} for one that bills readers.'
    ),
}


def remedy_for(reason: str) -> str | None:
    return next((r for signs, r in _REMEDIES.items() if re.search(signs, reason, re.I)), None)


def is_damaged_upload(reason: str) -> bool:
    """Says whether the service received other bytes than those that the checksum was made of."""
    return reason.startswith(("BadDigest", "XAmzContentChecksumMismatch"))


def of_errors(chain: Iterable[BaseException]) -> str:
    """Returns the service's own words from a library's error or its causes, if it gave any."""
    for error in chain:
        library = type(error).__module__.partition(".")[0]
        if isinstance(response := getattr(error, "response", None), dict):  # botocore
            said = response.get("Error", {})
            # The answer to HEAD has no body, and botocore then makes a code of the status.
            if not (code := str(said.get("Code", ""))).isdigit():
                return _joined(code, said.get("Message") or "")
        elif library == "azure":
            code = getattr(error, "error_code", None) or ""
            return _joined(getattr(code, "value", code), str(error).partition("\n")[0])
        elif library in ("gcsfs", "google") and (message := getattr(error, "message", "")):
            return re.sub(r", \d{3}$", "", of_page(str(message)))
    return ""


def of_page(text: str) -> str:
    """Returns the reason in an error's body: a bucket's XML, JSON, a page's title, or text."""

    def first(pattern: str) -> str:
        found = re.search(pattern, text, re.IGNORECASE | re.DOTALL)
        return html.unescape(found[1]) if found else ""

    if text.lstrip().startswith("<"):
        title = first("<title>(.*?)<")
        return _joined(title) or _joined(first("<Code>(.*?)<"), first("<Message>(.*?)<"))
    if text.lstrip().startswith("{"):
        return _joined(first(r'"(?:message|error_description|detail|error)"\s*:\s*"(.*?)(?<!\\)"'))
    return _joined(text.strip().partition("\n")[0])


def _joined(*parts: str) -> str:
    """Joins the parts on one line, with nothing that a terminal would take for a command."""
    line = " ".join(": ".join(filter(None, parts)).split())
    return "".join(filter(str.isprintable, line))
