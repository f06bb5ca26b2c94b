import json

from seetune.config.dialects.json_schema import json_schema
from seetune.core.terminal import say


def command() -> None:
    """Print a JSON Schema of config files, for an editor to complete and check keys with."""
    say(json.dumps(json_schema(), indent=2))
