"""The manual is true: its code runs, and prints what the pages say."""

import doctest
import importlib
import json
import pkgutil
import re
import textwrap
from pathlib import Path

import jax
import jax.numpy as jnp
import memory_per_device
import numpy as np
import pytest

import paramtree as pt
from benchmarks import report
from tests.helpers import ROOT

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
NAMES = {"jax": jax, "jnp": jnp, "np": np, "pt": pt}
FENCE = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


def blocks(page):
    """Each Python block's language and text, and the number of lines above its text."""
    text = page.read_text(encoding="utf-8")
    return [
        (found[2], textwrap.dedent(found[3]), text.count("\n", 0, found.start(3)))
        for found in FENCE.finditer(text)
        if found[2] in ("python", "pycon")
    ]


def docstring_examples():
    modules = [pt.__name__, *(m.name for m in pkgutil.walk_packages(pt.__path__, "paramtree."))]
    finder = doctest.DocTestFinder()
    found = (finder.find(importlib.import_module(name), globs=NAMES) for name in modules)
    return [test for tests in found for test in tests if test.examples]


def check(test):
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    failed, attempted = runner.run(test, out=report.append, clear_globs=False)
    if failed or not attempted:
        pytest.fail("".join(report) or f"{test.filename}:{test.lineno} has no >>>", pytrace=False)


def run_page(page):
    # Empty at first, so that a `python` block needs the imports that its reader needs.
    namespace = {"__name__": "__main__"}
    for language, source, above in blocks(page):
        if language == "python":
            exec(compile("\n" * above + source, page, "exec"), namespace)
        else:
            test = doctest.DocTestParser().get_doctest(
                source, NAMES | namespace, page.name, str(page), above
            )
            check(test)
            namespace = test.globs


EXAMPLES = docstring_examples()


@pytest.fixture(autouse=True)
def _in_a_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p)], ids=lambda page: page.name)
def test_the_code_on_a_page_runs(page):
    run_page(page)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_a_docstring_example_prints_what_it_says(example):
    check(example)


def test_no_example_goes_unseen():
    assert {language for page in PAGES for language, _, _ in blocks(page)} == {"python", "pycon"}
    for page in PAGES:
        fences = re.findall(r"^[ >]*(?:```|~~~)+ *py", page.read_text("utf-8"), re.MULTILINE)
        assert len(blocks(page)) == len(fences), page.name
    sources = [file.read_text("utf-8") for file in Path(pt.__file__).parent.rglob("*.py")]
    prompts = sum(len(re.findall(r"^ *>>> ", text, re.MULTILINE)) for text in sources)
    assert sum(len(test.examples) for test in EXAMPLES) == prompts > 0


@pytest.mark.parametrize(
    ("block", "error"),
    [
        ("```python\n1 / 0\n```", ZeroDivisionError),
        ("```python\njnp.ones(1)\n```", NameError),
        ("```pycon\n>>> 1 + 1\n3\n```", pytest.fail.Exception),
    ],
)
def test_a_wrong_block_fails(block, error, tmp_path):
    (tmp_path / "page.md").write_text(block)
    with pytest.raises(error):
        run_page(tmp_path / "page.md")


def test_the_table_of_bytes_per_device_is_what_its_code_prints(capsys):
    memory_per_device.main([])
    size, table = capsys.readouterr().out.split("\n\n")
    assert size == "7.00 billion parameters"
    assert table.count("\n") > 2
    assert f"\n\n{table}\n" in (DOCS / "devices.md").read_text("utf-8")


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"^::: paramtree\.(\S+)$", (DOCS / "api.md").read_text("utf-8"), re.M)
    assert sorted(listed) == sorted(pt.__all__)


def test_the_performance_tables_are_those_of_the_recorded_run():
    run = json.loads((DOCS / "performance.json").read_text("utf-8"))
    cases = {case["name"]: case for case in run["cases"]}
    page = (DOCS / "performance.md").read_text("utf-8")
    tables = re.findall(r"^\| Work \|.*?(?=\n\n)", page, re.MULTILINE | re.DOTALL)
    shown = set()
    for table in tables:
        (_, *headings), _, *rows = (line.strip("| ").split(" | ") for line in table.splitlines())
        for name, *cells in rows:
            for heading, cell in zip(headings, cells, strict=True):
                contender, kind = heading.split(", ")
                row = cases[name]["rows"][contender]
                figures = {
                    "time": report.duration(np.median(row["rounds"])),
                    "ratio": f"{report.ratio(cases[name], contender):.2f}",
                    "first call": report.duration(row["first"]),
                    "memory": f"{row['memory'] / 1e6:.0f} MB",
                }
                assert cell == figures[kind], (name, heading)
                shown.add(cell)
    speed = PAGES[0].read_text("utf-8").split("|--:|")[1].split("[Performance]")[0]
    headlines = set(re.findall(r"\d+\.\d+", speed))
    assert headlines
    assert headlines <= shown
