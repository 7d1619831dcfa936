"""The manual's commands and code run, and its links resolve. tests/cluster runs Spark's and Dask's."""

import json
import re
import shlex
import subprocess
import tomllib

import pytest

from support.doc_pages import (
    PAGES,
    ROOT,
    find_code_blocks,
    get_environment,
    prepare_example_files,
    run_command,
    run_script,
)

PATTERNS = "*.md", "docs/*.md", "examples/*/README.md", "benchmarks/paper/*.md"
ALL_PAGES = [page for pattern in PATTERNS for page in sorted(ROOT.glob(pattern))]


def start_server(command, directory):
    """Start a server on a free port of the loopback interface, and stop it once it is up."""
    (directory / "examples").symlink_to(ROOT / "examples")
    arguments = ["env", *shlex.split(command), "--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen(
        arguments, cwd=directory, env=get_environment(), stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            assert any("Uvicorn running" in line for line in server.stderr)
        finally:
            server.terminate()


def run_commands(code, directory):
    for line in code.replace("\\\n", " ").splitlines():
        command = line.partition(" #")[0].strip()
        if match := re.fullmatch(r'pip install "\.\[(.*)\]"', command):
            project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
            assert set(match[1].split(",")) <= project["optional-dependencies"].keys()
        elif command.startswith("make "):
            # These install packages or run this test, so CI runs them.
            assert command in (ROOT / ".ci" / "run").read_text()
        elif command.startswith("python -m benchmarks"):
            # These take minutes, and need data sets that the repository does not hold.
            usage = run_command([*command.split()[:3], "--help"], ROOT)
            assert all(option in usage for option in re.findall(r"--[\w-]+", command))
        elif "uvicorn" in command:
            start_server(command, directory)
        else:
            run_command(["bash", "-o", "pipefail", "-c", command], directory)


def run_python(block, directory, names):
    if "__main__" in block.code:
        run_script(block, directory)
    elif "def test_" in block.code:
        run_script(block, directory, "-m", "pytest", "-k", "installed or foreign")
    else:
        exec(compile(block.code, block.location, "exec", dont_inherit=True), names)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(find_code_blocks(page))], ids=lambda page: page.name
)
def test_every_block_of_a_page_runs_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = prepare_example_files(tmp_path)
    for block in find_code_blocks(page):
        if block.language == "sh":
            run_commands(block.code, tmp_path)
        elif block.language == "python":
            if not block.needs_cluster:
                run_python(block, tmp_path, names)
        else:
            {"toml": tomllib.loads, "json": json.loads, "text": str}[block.language](block.code)


def find_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", ALL_PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in find_anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_readme_example_runs_as_pasted_and_prints_its_stated_output(tmp_path):
    blocks = list(find_code_blocks(ROOT / "README.md"))
    example = next(block for block in blocks if block.language == "python")
    expected = blocks[blocks.index(example) + 1].code
    # Counts vary with the library versions and the CPU.
    assert re.sub(r"[\d.,]+", "N", run_script(example, tmp_path)) == re.sub(r"[\d.,]+", "N", expected)
