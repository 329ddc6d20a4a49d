import ast
import json
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_notebook_defines_tunes_shows_exports_and_calls(tmp_path, monkeypatch):
    spec = tmp_path / "jupyter/kernels/here/kernel.json"
    spec.parent.mkdir(parents=True)
    spec.write_text(json.dumps({"argv": [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]}))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path / "jupyter"))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.delenv("TRITON_INTERPRET")
    notebook, updates = nbformat.read(EXAMPLES / "softmax.ipynb", 4), []

    class Client(NotebookClient):
        def process_message(self, message, cell, index):
            if message["msg_type"] == "update_display_data":
                updates.append(message["content"]["data"]["text/plain"])
            return super().process_message(message, cell, index)

    Client(notebook, kernel_name="here", timeout=300, resources={"metadata": {"path": tmp_path}}).execute()

    table, rejection, plot, paths, configs = (
        cell.outputs[-1]["data"] for cell in notebook.cells if cell.get("outputs")
    )
    assert any("of 2 have a result" in update for update in updates)
    assert "<th>BLOCK</th>" in table["text/html"] and "<td>3000</td><td>4096</td>" in table["text/html"]
    assert table["text/plain"].startswith("softmax on ")
    assert "'BLOCK': 512" in rejection["text/plain"]
    assert len(plot["application/vnd.plotly.v1+json"]["data"]) == 2
    (file,) = tmp_path.glob("configs/softmax/*.json")
    assert str(file) in paths["text/plain"]
    used, won = ast.literal_eval(configs["text/plain"])
    assert used == won == json.loads(file.read_text())["entries"][0]["config"]


def test_the_pytest_example_passes(python):
    assert (
        "1 passed"
        in python("-m", "pytest", "-c", "/dev/null", "-p", "no:cacheprovider", EXAMPLES / "test_softmax.py").stdout
    )
