"""Every text of the page has its Chinese."""

import ast
from collections import defaultdict
from pathlib import Path
from string import Formatter

import yaml
from jinja2.ext import extract_from_ast

import seetune
from seetune.reporting.words import chinese
from seetune.server.ui.visit import TEMPLATES

SOURCE = Path(seetune.__file__).parent


def written_texts():
    for path in (*SOURCE.glob("reporting/*.html.jinja"), *SOURCE.glob("server/ui/*/*.jinja")):
        for _, name, texts in extract_from_ast(TEMPLATES.parse(path.read_text()), ("_", "_n"), babel_style=False):
            yield from texts[1:2] if name == "_n" else texts[:1]
    for path in (*SOURCE.glob("reporting/*.py"), *SOURCE.glob("server/ui/**/*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("_", "_n"):
                text = node.args[node.func.id == "_n"]
                yield from [text.value] if isinstance(text, ast.Constant) else []


def names_in(text):
    return {name for _, name, _, _ in Formatter().parse(text) if name}


def test_every_text_is_translated_with_the_same_names():
    texts = set(written_texts())
    assert "Skip to the content" in texts
    assert sorted(texts - chinese().keys()) == []
    assert [text for text, own in chinese().items() if names_in(own) != names_in(text)] == []


def test_a_text_has_one_translation():
    found = defaultdict(set)
    for path in SOURCE.glob("reporting/chinese/*"):
        for text, own in yaml.load(path.read_bytes(), yaml.BaseLoader).items():
            found[text].add(own)
    assert {text: own for text, own in found.items() if len(own) > 1} == {}


def test_no_translation_is_left_over():
    """Some texts, such as the names of metrics, come to `_` as values."""
    trees = (ast.parse(path.read_text()) for path in SOURCE.rglob("*.py"))
    constants = {node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    elsewhere = "\n".join(map(str, (*constants, *(path.read_text() for path in SOURCE.rglob("*.jinja")))))
    assert [text for text in chinese().keys() - set(written_texts()) if text not in elsewhere] == []
