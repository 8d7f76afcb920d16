import re

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient

from tests.helpers import ROOT


def read():
    return nbformat.read(ROOT / "examples" / "tour.ipynb", as_version=4)


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """From the id of each code cell to its outputs."""
    notebook, folder = read(), tmp_path_factory.mktemp("tour")
    # With no folder to search, "python3" is ipykernel's own kernel, on this interpreter.
    specs = KernelSpecManager(kernel_dirs=[])
    manager = AsyncKernelManager(kernel_name="python3", kernel_spec_manager=specs)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IPYTHONDIR", str(folder))
        NotebookClient(notebook, manager, timeout=240).execute(cwd=folder, cleanup_kc=True)
    return {cell.id: cell.outputs for cell in notebook.cells if cell.cell_type == "code"}


@pytest.fixture(scope="module")
def printed(outputs):
    return {
        name: "".join(out.text for out in found if out.get("name") == "stdout")
        for name, found in outputs.items()
    }


def numbers(text):
    return [float(x) for x in re.findall(r"\d+\.\d+", text)]


def html(outputs):
    return "".join(out.get("data", {}).get("text/html", "") for out in outputs)


def test_the_notebook_is_valid_and_stored_without_outputs():
    notebook = read()
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


def test_selectors_pick_what_the_text_says(printed):
    assert printed["selectors"].splitlines() == [
        "['encoder/fc1/b', 'encoder/fc1/w']",
        "['encoder/fc1/w']",
        "['head/w']",
    ]


def test_a_run_moves_the_state_alone(printed):
    moved = re.findall(r"(\S+) +moved by", printed["state"])
    assert moved == ["body/norm/mean", "body/norm/var"]


def test_training_fits_the_data_and_leaves_the_frozen_leaf(printed):
    before, after = numbers(printed["training"])
    assert after < 0.05 < 0.5 < before
    assert "trainable, but frozen by a rule: ['body/norm/scale']" in printed["training"]
    online, target, average = numbers(printed["averages"])
    assert max(online, average) < min(target, 0.05)


def test_the_worst_member_becomes_the_best(printed):
    before = numbers(printed["population"])
    assert len(set(before)) > 2
    assert numbers(printed["selection"]) == [min(before) if x == max(before) else x for x in before]


def test_the_layer_with_the_high_rate_is_found(printed, outputs):
    assert "first at [4, 0, 0]" in printed["divergence"]
    assert "not finite: [0 0 0 0 4 0]" in printed["first-index"]
    assert "first at [4, 0, 0]" in html(outputs["first-index"])


def test_vectors_and_packing_keep_the_model(printed):
    online, *_ = numbers(printed["averages"])
    same, near, far = numbers(printed["vectors"])
    # Two rows of weights, the bias, the scale, the offset and the head, each 32 wide.
    assert "(192,) with head/w at slice(160, 192" in printed["vectors"]
    assert same == pytest.approx(online, abs=2e-4)
    assert same < far > near
    assert numbers(printed["packing"]) == pytest.approx([online], abs=2e-4)
    assert "round trip True" in printed["packing"]


def test_a_split_tree_takes_a_step_and_comes_back_from_its_file(printed):
    assert "4 x (2, 8)" in printed["placement"]
    assert printed["files"].startswith("step 301 with no differences\n1 added, 5 removed, 2 moved")


def test_trees_are_drawn_as_html(outputs):
    assert "<details" in html(outputs["model"])
    assert "treescope" in html(outputs["treescope"])


def test_the_diff_shows_what_training_moved(outputs):
    page = html(outputs["diff"])
    assert "body/fc/w" in page
    assert 'class="pt-bar"' in page
    assert "body/norm/scale" not in page


def test_errors_name_the_paths(printed):
    assert "body/norm" in printed["typo"]
    assert all(phrase in printed["mismatch"] for phrase in ("body/fc/bias", "(32,)", "(8,)"))


def test_no_cell_warns(outputs):
    assert not [out for found in outputs.values() for out in found if out.get("name") == "stderr"]
