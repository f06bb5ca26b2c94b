import json
import sys
from contextlib import redirect_stdout

from seetune.api.train import train
from seetune.cli.arguments import Settings
from seetune.core.processes import prints_results
from seetune.core.terminal import say
from seetune.dialects.arguments import split_arguments


def command(settings: Settings = None) -> None:
    """Check, plan and train.

    Three keys are enough: model_name_or_path, dataset and output_dir. The metrics go to standard output as JSON.
    """
    file, overrides = split_arguments(settings or [])
    with redirect_stdout(sys.stderr):  # trackers print there, and it is for the result alone
        result = train(file, **overrides)
    if prints_results():
        say(json.dumps(result.metrics))
