"""The manual's links lead somewhere, its commands exist, and its generated pages are current."""

import re
from pathlib import Path

import pytest
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from benchmarks import architectures
from tools import cli_reference

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def code(page):
    """Each fenced block and each span of code, on lines of their own."""
    blocks = re.findall(r"^```.*?\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return "\n".join(blocks + re.findall(r"`([^`]+)`", prose(page)))


def links(page):
    return re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`\n]*`", "", prose(page)))


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    for name, anchor in links(page):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_readme_links_every_page():
    assert set(PAGES[1:]) <= {ROOT / name for name, _ in links(PAGES[0])}


@each_page
def test_commands_and_their_flags_exist(page):
    for name, words in re.findall(r"(?:^|/|[|$] )tvmstack ([a-z]+)\b([^#|\n]*)", code(page), re.MULTILINE):
        if name == "manifest":  # the text that is signed
            continue
        commands = cli_reference.commands()
        command = commands.get(" ".join([name, *words.split()[:1]])) or commands[name]
        flags = {flag for param in command.params for flag in param.opts}
        assert set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", words)) <= {*flags, "--help"}, f"{name}{words}"


def test_the_command_reference_is_current():
    assert cli_reference.PAGE.read_text() == cli_reference.page(), "Run python -m tools.cli_reference."


def test_the_supported_models_are_the_surveys():
    """docs/internals/testing.md has the command that writes the results and the page."""
    results = architectures.read_results(ROOT / f"benchmarks/architectures-{transformers.__version__}.json")
    assert results.keys() >= MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys()
    assert (ROOT / "docs/reference/supported-models.md").read_text() == architectures.page(results)
    matching = sum(
        results[kind].outcome == architectures.MATCHES for kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    )
    assert re.search(
        rf"Of the {len(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)} causal[^.]*\[{matching} match",
        PAGES[0].read_text(),
    )


def test_the_page_that_the_gpu_kit_ships_stands_alone():
    assert [name for name, _ in links(ROOT / "docs/internals/gpu-kit.md") if name] == []


def test_nothing_installs_the_project_by_name():
    """It is on no index, so that name would find nothing, or another project."""
    for file in [*PAGES, *ROOT.glob("tvm_stack/**/*.py")]:
        assert not re.search(r"pip install ['\"]?tvmstack", file.read_text()), file
