"""Fine-tune vision-language models. The names in `__all__` are the public API; the subpackages are not."""

from seetune import _safe_path  # noqa: F401
from seetune.api.chat import Chat, chat
from seetune.api.check import CheckResult, check
from seetune.api.demo import DemoResult, demo
from seetune.api.doctor import DoctorResult, doctor
from seetune.api.estimate import Alternative, EstimateResult, estimate
from seetune.api.eval import EvalResult, eval
from seetune.api.export import ExportResult, export
from seetune.api.report import report
from seetune.api.show import ShownRow, show
from seetune.api.train import TrainResult, train
from seetune.core.answers import Answer
from seetune.core.errors import (
    ConfigError,
    DataError,
    Interrupted,
    NonFiniteError,
    RankError,
    ResourceError,
    SeetuneError,
)
from seetune.core.findings import Account, Finding, Problem

__all__ = [
    "Account",
    "Alternative",
    "Answer",
    "Chat",
    "CheckResult",
    "ConfigError",
    "DataError",
    "DemoResult",
    "DoctorResult",
    "EstimateResult",
    "EvalResult",
    "ExportResult",
    "Finding",
    "Interrupted",
    "NonFiniteError",
    "Problem",
    "RankError",
    "ResourceError",
    "SeetuneError",
    "ShownRow",
    "TrainResult",
    "chat",
    "check",
    "demo",
    "doctor",
    "estimate",
    "eval",
    "export",
    "report",
    "show",
    "train",
]
