"""`tuner optimize` on a card: the profiler's traces and their markers, in eager launches and in a CUDA graph."""

import json
import sys
from pathlib import Path

import pytest

from tuner.bench.cards import find_cards

pytestmark = pytest.mark.skipif(not find_cards(), reason="needs a GPU")
PROGRAMS = Path(__file__).parents[1] / "capture/programs"
PROGRAM = """
import sys, torch
from steps import scale

x, w = torch.randn(2**24, device="cuda"), torch.randn(4096, 4096, device="cuda", dtype=torch.float16)
step = lambda: (scale(x), w @ w)
for _ in range(3):
    step()
if sys.argv[1] == "graph":
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    step = graph.replay
while True:
    step()
"""


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_a_pin_is_proved_beside_a_kernel_of_cublas(mode, cli, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    options = "--trials", 16, "--for", "6s", "--summary", "s.json"
    done = cli("optimize", *options, "--", sys.executable, "program.py", mode, PYTHONPATH=str(PROGRAMS))
    summary = json.loads((tmp_path / "s.json").read_text())
    (pin,) = summary["proof"]["pins"]
    assert (summary["status"], pin["outcome"], summary["host_bound"], summary["notes"]) == (
        "faster",
        "proven",
        False,
        [],
    )
    assert pin["time"]["before_us"] / pin["time"]["after_us"] == pytest.approx(pin["search_gain"], rel=0.25)
    assert 0.1 < summary["proof"]["untunable"]["cuBLAS"] < 0.9
    assert ("once more" in done.stderr) == (mode == "graph")
