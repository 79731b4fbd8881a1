"""The manual's code runs as written, its links lead somewhere, and its reference is current and whole."""

import importlib.util
import inspect
import re
import runpy
import subprocess
import sys
from pathlib import Path
from typing import Any

import pytest
from helpers import PATIENCE

import sluicedb

ROOT = Path(__file__).parents[2]
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", ROOT / "benchmarks/README.md", *sorted(ROOT.glob("docs/*.md"))]
}
EXTRAS = ["distributed", "langchain_community", "langchain_core", "llama_index", "sklearn", "umap"]
EXTRAS += ["chromadb", "lancedb", "qdrant_client"]  # the page on moving from them runs where all are installed
ON_A_GPU, WITH_UMAP, WITH_LLAMAINDEX = "torch.cuda.graph", "from umap", "from llama_index"
LOCAL_CLUSTER = 'LocalCluster(processes=True, host="127.0.0.1", dashboard_address=None'


def run_page(page, folder, without=()):
    """Run a page's Python blocks in a new process, as a reader would. A traceback's line numbers are the page's."""
    code = ""
    for block in re.finditer(r"```python\n(.*?)```", PAGES[page], re.DOTALL):
        if not any(words in block[1] for words in without):
            code += "\n" * (PAGES[page].count("\n", 0, block.start(1)) - code.count("\n")) + block[1]
    assert "assert " in code, "a page shows its results with assert"
    assert code.count("LocalCluster(") == code.count(LOCAL_CLUSTER), "a cluster must listen on this machine alone"
    for name in EXTRAS:
        if f"from {name}" in code and not importlib.util.find_spec(name):
            pytest.skip(f"needs {name}")
    done = subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, f"{page}\n{done.stderr}"


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if "```python" in text])
def test_the_code_of_a_page_runs(page, tmp_path):
    run_page(page, tmp_path, without=[ON_A_GPU, WITH_UMAP, WITH_LLAMAINDEX])


@pytest.mark.slow
def test_the_code_that_needs_llamaindex_runs(tmp_path):
    run_page("docs/integrations.md", tmp_path, without=["sklearn", "langchain", WITH_UMAP])


@pytest.mark.gpu
@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if ON_A_GPU in text])
def test_the_code_that_needs_a_gpu_runs(page, tmp_path):
    run_page(page, tmp_path)


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if WITH_UMAP in text])
def test_the_code_that_needs_umap_runs(page, tmp_path):
    run_page(page, tmp_path)


def anchors(path):
    """What GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", re.sub(r"(?s)```.*?```", "", PAGES[page])):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"


def test_the_reference_is_current():
    made = runpy.run_path(str(ROOT / "docs/make_api.py"))
    assert PAGES["docs/api.md"] == made["page"](), "run python docs/make_api.py"


def test_the_reference_has_every_public_name():
    ops = [name for name, value in vars(sluicedb.ops).items() if getattr(value, "__module__", "") == "sluicedb.ops"]
    public = {*sluicedb.__all__, *sluicedb._ON_DEMAND, "open", *(name for name in ops if name[0] != "_")} - {"ops"}
    if importlib.util.find_spec("distributed"):
        public.update(importlib.import_module("sluicedb.cluster").__all__)
    assert public - set(re.findall(r"^(?:###|\|) `(?:\w+\.)*(\w+)", PAGES["docs/api.md"], re.MULTILINE)) == set()


def public_callables(made):
    """Each function, constructor and method of the reference, with whatever holds its docstring."""
    for entry in " ".join(made["SECTIONS"].values()).split():
        thing = made["resolve"](entry)[1]
        if inspect.isfunction(thing):
            yield thing, thing
            continue
        if entry in made["CONSTRUCTED"]:
            yield thing.__init__, thing
        for name, member in made["members"](thing, []).items():
            function = getattr(member, "__func__", member)
            if inspect.isfunction(function) and not name.startswith("_"):
                yield function, function


def test_public_callables_have_types_and_describe_their_parameters_and_result():
    made, faults = runpy.run_path(str(ROOT / "docs/make_api.py")), []
    for function, documented in public_callables(made):
        sections, annotations = made["parse"](documented)[1], dict(function.__annotations__)
        heads = [head.split(" : ")[0] for head, _ in sections.get("Parameters", [])]
        described = {name.lstrip("*") for head in heads for name in head.split(", ")}
        taken = set(inspect.signature(function).parameters) - {"self", "cls"}
        if described != taken:
            faults.append(f"{function.__qualname__} describes {sorted(described)}, but takes {sorted(taken)}")
        if annotations["return"] is not None and not {"Returns", "Yields"} & set(sections):
            faults.append(f"{function.__qualname__} does not describe its result")
        faults += [f"{function.__qualname__}: {name} is Any" for name, kind in annotations.items() if kind is Any]
    assert not faults, "\n".join(dict.fromkeys(faults))


@pytest.mark.parametrize("page", PAGES)
def test_the_source_files_that_a_page_names_exist(page):
    named = re.findall(r"`((?:\w+/)+\w+\.py)`", PAGES[page])
    assert [
        path
        for path in named
        if not any((top / path).exists() for top in (ROOT, ROOT / "src/sluicedb", (ROOT / page).parent))
    ] == []
