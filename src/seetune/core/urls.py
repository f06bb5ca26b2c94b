"""How much of a URL may be shown or stored."""

import re

# The second form is a password with a slash in it. A colon before anything but a port gives it away.
_USER_INFO = re.compile(r"(?<=//)(?:[^/?#]*@|[^/?#:\[]*:(?!\d*(?:[/?#]|$)).*@)")
_URL_IN_TEXT = re.compile(r"""(?<=\w:)[\\/]{2}[^\s'"]*""")


def without_secrets(url: str) -> str:
    """A signed URL has its key in the query, and others have a password before the host."""
    return re.split("[?#]", _USER_INFO.sub("", url, count=1))[0]


def without_secrets_in(message: str) -> str:
    """For a message that quotes a row. A quotation that was cut before the URL's path may end in its password."""
    return _URL_IN_TEXT.sub(lambda url: without_secrets(url[0]) if "/" in url[0][2:] else "//...", message)
