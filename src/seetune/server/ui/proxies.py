"""The proxies and tunnels through which a browser on another machine reaches the page."""

import os
import re
from urllib.parse import urlsplit

from seetune.core.errors import ConfigError

_CODESPACES_DOMAIN = "GITHUB_CODESPACES_PORT_FORWARDING_DOMAIN"
_JUPYTER = ("JUPYTERHUB_PUBLIC_URL", "JUPYTERHUB_SERVICE_PREFIX", "JUPYTER_SERVER_URL")


def name_in(written: str) -> str:
    """Returns the host of a URL, or of a name with or without a port. It is empty unless it is a plain name."""
    try:
        name = urlsplit(written.strip() if "://" in written else f"//{written.strip()}").hostname or ""
        name = name.encode("idna").decode()  # as a browser sends it
    except ValueError:
        return ""
    return name if re.fullmatch(r"(\*\.)?\w[\w.-]{0,252}|[0-9a-f]*:[0-9a-f:.]+", name) else ""


def allowed_name(written: str) -> str:
    if name := name_in(written):
        return name
    text = f"{written!r:.80} names no host. Give the proxy's name, such as hub.example.org or *.example.org."
    raise ConfigError(text, "--allow-host")


def proxy_address(port: int) -> str | None:
    """Returns where the notebook or editor around this process serves the port. A hub may tell only the path."""
    variables = os.environ
    if "{{port}}" in (template := variables.get("VSCODE_PROXY_URI", "")):
        return template.replace("{{port}}", str(port)).rstrip("/") + "/"
    if (name := variables.get("CODESPACE_NAME")) and (domain := variables.get(_CODESPACES_DOMAIN)):
        return f"https://{name}-{port}.{domain}/"
    if jupyter := next(filter(None, map(variables.get, _JUPYTER)), None):
        return f"{jupyter.rstrip('/')}/proxy/{port}/"
    return None


def proxy_names(port: int) -> list[str]:
    """Returns the name of that proxy, which needs no --allow-host."""
    return list(filter(None, [name_in(proxy_address(port) or "")]))


def advice(port: int, query: str) -> str | None:
    """Says how to open the page from another machine, if the environment suggests that the user is on one."""
    if address := proxy_address(port):
        place = "" if name_in(address) else "this path on your hub or editor: "
        way = "With jupyter-server-proxy" if any(map(os.environ.get, _JUPYTER)) else "From another machine"
        return f"{way}, open {place}{address}?{query}"
    if os.environ.get("SSH_CONNECTION"):
        return f"From your own machine, first run `ssh -N -L {port}:127.0.0.1:{port} THIS_MACHINE`."
    return None
