"""The server's part of `eval`: it is found, it is asked, and its answers are set beside the run's."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

from seetune.commands.evaluate.preparing import Prepared
from seetune.commands.evaluate.served.answer_causes import AnswerExaminer
from seetune.commands.evaluate.served.answers import are_equal, end_token, served_answer
from seetune.commands.evaluate.served.asking import Asked, Asker
from seetune.commands.evaluate.served.client import open_client
from seetune.commands.evaluate.served.comparing import with_differences, with_verdict
from seetune.commands.evaluate.served.cures import Cures
from seetune.commands.evaluate.served.discovery import OLLAMA_FINGERPRINT, Server, discover
from seetune.commands.evaluate.served.endpoint import Endpoint
from seetune.commands.evaluate.served.prompt_causes import Counts, PromptExaminer
from seetune.commands.evaluate.served.requests import NOT_IN_THE_API
from seetune.commands.export.engines import OLLAMA
from seetune.config.runs import OpenedRun
from seetune.core.errors import DataError
from seetune.core.events import Note, Reporter, Working
from seetune.core.findings import counted
from seetune.core.results import EndpointResult
from seetune.distributed.ranks import Ranks
from seetune.inference.generation import Completion
from seetune.inference.scoring import Scored, groups_of_rows
from seetune.metrics.attempts import attempt_of
from seetune.metrics.table import main_metric
from seetune.reporting.evaluations import Evaluation, place_of_row


def find_server(endpoint: Endpoint, run: OpenedRun, report: Reporter) -> Server:
    report(Working("looking for the server", slow=True))
    with open_client(endpoint, report) as client:
        return discover(client, run.folder)


@dataclass
class ServedModel:
    """Only the first rank calls its methods, in their order here, so that the server gets each row once."""

    endpoint: Endpoint
    server: Server
    report: Reporter
    _asked: Asked | None = None

    def ask(self, prepared: Prepared) -> None:
        """Call it before the model is loaded, so that a server that answers nothing costs no time."""
        place = f"{self.endpoint.url}{f' ({self.server.engine})' if self.server.engine else ''}"
        self.report(Note(f"Asking {self.server.model!r:.200} at {place} about {counted(len(prepared.ids), 'row')}."))
        with open_client(self.endpoint, self.report) as client:
            self._asked = Asker(client, self.server, prepared).ask_all()
        if any(reply.system_fingerprint == OLLAMA_FINGERPRINT for reply in self._asked.replies.values()):
            self.server = replace(self.server, engine=OLLAMA)

    def beside(self, evaluation: Evaluation, tuned: Scored, prepared: Prepared) -> Evaluation:
        """Returns the run's evaluation with the server's answers, scores and verdict, and without its pictures."""
        asked, corpus, family = self._asked, prepared.corpus, prepared.models.named["tuned"][1]
        assert asked is not None
        self.report(Working("comparing the server's answers", slow=True))
        if not (own := tuned.answers):
            raise DataError("The run has answered no row. Run `seetune check` on the rows.")
        replies = {one: asked.replies[one] for one in own if one in asked.replies}
        said = {one: served_answer(replies.get(one), own[one], corpus.example(one), family) for one in own}
        texts = {
            one: Completion([], it.predict, "stop" if attempt_of(it).stopped else "length") for one, it in said.items()
        }
        # An equal answer gets equal rewards, also from a function that reads its tokens.
        texts |= {one: it for one, it in tuned.completions.items() if it.text == said[one].predict and one in replies}
        said = prepared.scoring.rewarded(said, texts, tuned.step)
        served = prepared.scoring.scored(tuned.task, said, Ranks(prepared.models.ranks.device))
        is_json = tuned.task.kind == "json" or bool(prepared.run.config.generation.json_schema)
        equal = {one for one in replies if are_equal(own[one], said[one], is_json)}

        with open_client(self.endpoint, self.report) as client:
            asker, cures = Asker(client, self.server, prepared), Cures(self.server.engine, family, prepared.run.config)
            theirs = {one: reply.prompt_tokens for one, reply in replies.items()}
            counts = {one: Counts(len(asker.prompt(one)), count) for one, count in theirs.items() if count}
            other_prompts = {one for one in counts if counts[one].excess}
            unexplained = {one: (own[one], said[one]) for one in sorted(replies.keys() - equal - other_prompts)}
            causes = PromptExaminer(asker, asked, counts, cures).causes()
            causes |= AnswerExaminer(asker, asked, unexplained, cures).causes()

        result = EndpointResult(
            url=self.endpoint.url,
            model=self.server.model,
            engine=self.server.engine,
            failed=[problem for one, problem in asked.failed.items() if one in own],
            equal_answers=len(equal) / len(own),
            equal_prompts=1 - len(other_prompts) / len(counts) if counts else None,
            causes=causes,
            notes=list(_notes(asked, len(replies) - len(counts), prepared)),
        )
        groups = groups_of_rows(corpus, own)
        result = with_differences(result, tuned.measures, served.measures, groups)
        result = with_verdict(result, tuned.metrics, main_metric(tuned.task, tuned.metrics), groups)
        added = {
            (answer.dataset, answer.file, answer.row): {
                "served": asdict(answer),
                "is_equal": one in equal,
                "prompt_tokens": {"tuned": len(asker.prompt(one)), "served": theirs.get(one)},
            }
            for one, answer in served.answers.items()
        }
        rows = [row | {"pictures": []} | added.get(place_of_row(row), {}) for row in evaluation["rows"]]
        metrics = evaluation["metrics"] | {"served": served.metrics}
        return evaluation | {"metrics": metrics, "endpoint": asdict(result), "rows": rows}


def _notes(asked: Asked, uncounted: int, prepared: Prepared) -> Iterator[str]:
    if uncounted:
        yield (
            f"The server reports no usage for {counted(uncounted, 'row')}, so it is not known whether their prompts "
            "and pictures have as many tokens as in training."
        )
    end = end_token(prepared.models.named["tuned"][1])
    if any(reply.message.text.strip().endswith(end) for reply in asked.replies.values()):
        yield f"The server's answers end with {end}. It is left out here, and your program must remove it too."
    for how, ids in asked.changed.items():
        yield f"In {counted(len(ids), 'row')}, {how}."
    if keys := prepared.run.config.generation.changed(*NOT_IN_THE_API):
        yield f"The OpenAI API has no {' or '.join(keys)}, so the server has used its own."
