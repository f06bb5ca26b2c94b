"""How much a browser may send to the page. docs/ui.md lists these limits."""

from seetune.server.limits import BODY_BYTES

UPLOAD_BYTES = BODY_BYTES
FORM_BYTES = 4 * 2**20
"""A config file may have 1 MB, and a form takes up to three bytes for each of its own."""
FIELDS = 10_000
"""Of one form."""
