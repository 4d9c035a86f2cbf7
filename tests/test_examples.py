"""Execute every notebook, and every Python block of the documentation, in a Jupyter kernel."""

import os
import re
from pathlib import Path

import jax
import nbformat
import pytest
from nbclient import NotebookClient

pytestmark = pytest.mark.examples

REPOSITORY_ROOT = Path(__file__).parents[1]
NOTEBOOK_PATHS = sorted(REPOSITORY_ROOT.glob("notebooks/*.ipynb"))
PAGE_PATHS = [
    REPOSITORY_ROOT / "README.md",
    REPOSITORY_ROOT / "models.md",
    *sorted(REPOSITORY_ROOT.glob("docs/*.md")),
]
PYTHON_BLOCK_PATTERN = re.compile(r"^( *)```python\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


def extract_python_blocks(page_path):
    matches = PYTHON_BLOCK_PATTERN.findall(page_path.read_text("utf-8"))
    return [re.sub(f"(?m)^{indent}", "", code) for indent, code in matches]


def execute_notebook(notebook, working_directory):
    # The kernel inherits XLA_FLAGS from conftest.py, but not the settings in `jax.config`.
    environment = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": jax.config.jax_compilation_cache_dir,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "PYTHONPATH": str(REPOSITORY_ROOT),
    }
    if data_directory := os.environ.get("GMGIG_DATA"):
        environment["GMGIG_DATA"] = str(Path(data_directory).resolve())
    resources = {"metadata": {"path": str(working_directory)}}
    NotebookClient(notebook, kernel_name="python3", resources=resources).execute(env=environment)


def list_outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def count_images(notebook):
    return sum("image/png" in output.get("data", {}) for output in list_outputs(notebook))


@pytest.mark.parametrize("notebook_path", NOTEBOOK_PATHS, ids=lambda path: path.stem)
def test_notebook_executes_and_produces_images(notebook_path, tmp_path):
    notebook = nbformat.read(notebook_path, as_version=4)
    if "load_landmine" in notebook_path.read_text("utf-8") and not os.environ.get("GMGIG_DATA"):
        pytest.skip("GMGIG_DATA is not set, and a test must not download the landmine data")
    execute_notebook(notebook, tmp_path)
    assert count_images(notebook) > 0


@pytest.mark.parametrize("notebook_path", NOTEBOOK_PATHS, ids=lambda path: path.stem)
def test_notebook_has_stored_outputs_without_errors(notebook_path):
    notebook = nbformat.read(notebook_path, as_version=4)
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")
    assert count_images(notebook) > 0
    for output in list_outputs(notebook):
        assert output.output_type != "error"
        assert output.get("name") != "stderr", output.text


@pytest.mark.parametrize(
    "page_path",
    [path for path in PAGE_PATHS if extract_python_blocks(path)],
    ids=lambda path: path.name,
)
def test_python_blocks_of_page_execute_in_order(page_path, tmp_path):
    blocks = extract_python_blocks(page_path)
    assert len(blocks) == page_path.read_text("utf-8").count("```python")
    cells = [nbformat.v4.new_code_cell(block) for block in blocks]
    execute_notebook(nbformat.v4.new_notebook(cells=cells), tmp_path)
