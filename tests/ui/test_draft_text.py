"""A field changes one key of the draft, however the YAML is written."""

from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from seetune.config.dialects.arguments import merge
from seetune.config.dialects.llamafactory import resolve
from seetune.core.errors import ConfigError
from seetune.server.ui.draft import FIRST_DRAFT, settings_of, with_key

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.yaml"))


@pytest.mark.parametrize(
    ("before", "value", "after"),
    [
        ("", "1", "seed: 1\n"),
        ("# only this", "1", "# only this\nseed: 1\n"),
        ("a: 1\nseed: 5  # mine\nb: 2\n", "1", "a: 1\nseed: 1  # mine\nb: 2\n"),
        ("a: 1\nseed: 5  # mine\nb: 2\n", None, "a: 1\nb: 2\n"),
        ("seed:\n# next\nb: 2\n", "1", "seed: 1\n# next\nb: 2\n"),
        ("seed:\n- 1\n- [2]\n\n# next\nb: 2\n", "1", "seed: 1\n\n# next\nb: 2\n"),
        ("seed:\n  a:\n    b: 1\n# next\nb: 2\n", None, "# next\nb: 2\n"),
        ("seed: |\n  one\n  # two\n\nb: 2\n", "1", "seed: 1\n\nb: 2\n"),
        ("b: |\n  one", "1", "b: one\nseed: 1\n"),
        ("---\na: 1\n...\n", "1", "---\na: 1\nseed: 1\n...\n"),
        ("  a: 1\n", "1", "  a: 1\n  seed: 1\n"),
        ("{a: 1}  # all\n", "1", "{a: 1, seed: 1}  # all\n"),
        ("{seed: 2, a: 1}", None, "{a: 1}"),
        ('{\n  "seed": 2,\n  "a": 1\n}\n', None, '{\n  "a": 1\n}\n'),
        ("a: 猫 😀\r\nb: 2\r\n", "1", "a: 猫 😀\r\nb: 2\r\nseed: 1\r\n"),
        ("\ufeffa: 😀\r\nseed: 2\r\nb: 2", None, "\ufeffa: 😀\r\nb: 2"),
        ("Seed: 2\na: 1\nseed: 3\n", "1", "seed: 1\na: 1\n"),
        ("a: &n 5\nseed: *n  # same\n", "1", "a: &n 5\nseed: 1  # same\n"),
        ("seed: &n 5\na: *n  # same\n", "1", "seed: 1\na: 5  # same\n"),
        ("# top\na: &all {seed: 5}\n<<: *all\n", None, "# top\na: {seed: 5}\n"),
        ("a: ${seed}\nseed: 5\n", "1", "a: ${seed}\nseed: 1\n"),
    ],
)
def test_the_rest_of_the_text_stays(before, value, after):
    assert with_key(before, "seed", value) == after


@pytest.mark.parametrize("name", ["2024", "1e3", "true", "no", "null", "007", "1_0", "1:30", "a #b", "${x}", "~", "*"])
def test_a_name_stays_the_name_that_was_typed(name):
    draft = with_key(with_key(FIRST_DRAFT, "dataset", name), "output_dir", name)
    config, _ = resolve(settings_of(draft), find_data=False)
    assert (config.data.dataset, config.output.output_dir) == ((name,), name)
    assert [line.partition(":")[0] for line in draft.splitlines()[1:3]] == ["dataset", "output_dir"]


def test_a_number_keeps_its_spelling():
    draft = with_key(with_key("", "learning_rate", "3e-4"), "quantization_bit", "4")
    assert with_key(draft, "bf16", "true") == "learning_rate: 3e-4\nquantization_bit: 4\nbf16: true\n"


@pytest.mark.parametrize("draft", ["a: [", "a: 1\na: 2", "- a", "a: !!int x", "a: \udcff", "#" * 1_000_001])
def test_a_broken_text_is_refused(draft):
    with pytest.raises(ConfigError, match="The YAML"):
        with_key(draft, "seed", "1")


@pytest.mark.parametrize("file", EXAMPLES, ids=lambda file: file.stem)
def test_an_example_changes_in_one_line(file):
    before = file.read_text()
    after = with_key(before, "output_dir", "saves/other")
    assert settings_of(after) == merge(file, {"output_dir": "saves/other"})
    assert sum(one != other for one, other in zip(before.splitlines(), after.splitlines(), strict=True)) == 1


_PIECES = [*"\n\r\t #:,-'\"\\[]{}&*!|>%猫😀\x85\u2028a1", "${", "${a}", "1e3", "true", "---", ": ", " #"]
TEXTS = st.lists(st.sampled_from(_PIECES), max_size=6).map("".join)
KEYS = st.sampled_from(["prompt", "dataset", "output_dir", "classes"])
VALUES = TEXTS | st.integers() | st.booleans() | st.lists(TEXTS, max_size=2) | st.dictionaries(KEYS, TEXTS, max_size=2)
STYLES = st.fixed_dictionaries(
    {
        "default_flow_style": st.sampled_from([None, True, False]),
        "default_style": st.sampled_from([None, '"', "|", ">"]),
        "line_break": st.sampled_from(["\n", "\r\n"]),
        "explicit_start": st.booleans(),
        "explicit_end": st.booleans(),
        "allow_unicode": st.booleans(),
        "width": st.sampled_from([10, 80]),
    }
)
EDITS = st.lists(st.tuples(KEYS, st.none() | VALUES), min_size=1, max_size=4)


@given(st.dictionaries(KEYS, VALUES.filter(lambda value: "${" not in repr(value))), STYLES, EDITS)
def test_any_edits_of_any_text_give_the_wanted_settings(first, style, edits):
    draft = f"# my note{style['line_break']}{yaml.safe_dump(first, **style)}"
    wanted = settings_of(draft)
    for key, value in edits:
        draft = with_key(draft, key, value)
        wanted = {name: own for name, own in (wanted | {key: value}).items() if own is not None}
        assert settings_of(draft) == wanted
        assert draft.startswith("# my note")
