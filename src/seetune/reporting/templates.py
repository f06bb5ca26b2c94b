"""The report's templates with their filters. The local page builds on them."""

from jinja2 import BaseLoader, ChoiceLoader, Environment, PackageLoader, StrictUndefined

from seetune.config.paths import name_only, without_folders
from seetune.reporting.charts import HEIGHT, WIDTH
from seetune.reporting.evaluations import data_described, heading, whole_result
from seetune.reporting.gallery import gallery_of
from seetune.reporting.labels import metric_label, metric_value
from seetune.reporting.places import path_in, place_of
from seetune.reporting.scores import detail_tables, distinct_answers, score_table, served_table
from seetune.reporting.verdict import verdict_of
from seetune.reporting.words import _, _n

MOST_LISTED = 50
LONGEST_TEXT = 2000


def templates(*further: BaseLoader) -> Environment:
    pages = Environment(
        loader=ChoiceLoader([*further, PackageLoader(__package__, ".")]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        optimized=False,  # it would keep a filter's result for a constant, in the language of its first use
    )
    pages.filters |= {"label": metric_label, "shortened": shortened}
    pages.filters |= {"heading": heading, "name_only": name_only, "without_folders": without_folders}
    pages.filters |= {"result": whole_result, "verdict": verdict_of, "gallery": gallery_of}
    pages.filters |= {"data_described": data_described, "path_in": path_in, "place_of": place_of}
    pages.globals |= {"score_table": score_table, "detail_tables": detail_tables, "distinct_answers": distinct_answers}
    pages.globals |= {"served_table": served_table, "value_of": metric_value, "_": _, "_n": _n}
    pages.globals |= {"width": WIDTH, "height": HEIGHT, "most": MOST_LISTED}
    return pages


def shortened(value: object, longest: int = LONGEST_TEXT) -> str:
    """Cuts the middle out of a long text. The end stays, since that is a prompt's question."""
    text = str(value)
    if len(text) <= longest:
        return text
    half = longest // 2
    return f"{text[:half]}\n[{_('{n} characters', n=f'{len(text) - 2 * half:,}')}]\n{text[-half:]}"
