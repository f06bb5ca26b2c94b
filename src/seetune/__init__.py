"""Fine-tune vision-language models. The names in `__all__` are the public API; the subpackages are not."""

from seetune import _safe_path  # noqa: F401
from seetune.commands.api import Chat, chat, check, doctor, estimate, eval, export, report, show, train
from seetune.commands.demo import demo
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
from seetune.core.results import (
    Alternative,
    Answer,
    CheckResult,
    DemoResult,
    DoctorResult,
    EstimateResult,
    EvalResult,
    ExportResult,
    ShownRow,
    TrainResult,
)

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
