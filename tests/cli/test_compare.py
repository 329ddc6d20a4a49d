import json
from dataclasses import replace

from ..tracking.samples import H100, Store, failure, result, run

A100 = "NVIDIA A100-SXM4-80GB"


def timed(n, latency, spread=0.01, **changes):
    span = (latency * (1 - spread), latency * (1 + spread))
    return result(n, latency_us=latency, intervals={"latency_us": span}, **changes)


def verdicts(done):
    return {each["shape"]["N"]: each["verdict"] for each in json.loads(done.stdout)["results"]}


def test_two_searches_though_the_first_is_superseded(cli, tmp_path):
    first = [timed(1, 10), timed(2, 10), timed(3, 10, 0.2), timed(4, 10), failure(5), timed(6, 10), timed(8, 10, 0)]
    second = [timed(1, 5, config={"BLOCK": 8}), timed(2, 11), timed(3, 11), failure(4), timed(5, 1), timed(7, 1)]
    searches = {"aaaa01": first, "bbbb02": [*second, timed(8, 10.1, 0)]}
    Store(tmp_path / "store").add(*(replace(run(r), search_id=name) for name, own in searches.items() for r in own))
    done = cli("compare", "aaaa", "latest", "--json")
    assert list(verdicts(done).values()) == ["faster", "slower", "same", "broken", "fixed", "removed", "added", "same"]
    faster = json.loads(done.stdout)["results"][0]
    assert (faster["speedup"], faster["changed"], faster["noise_assumed"]) == (2, {"BLOCK": [64, 8]}, False)
    assert "2.00x faster BLOCK 64 -> 8" in " ".join(cli("compare", "previous", "bbbb02").stdout.split())
    assert "Newest searches: bbbb02 (scale" in cli("compare", "cccc", "latest", code=2).stderr


def test_two_gpus_and_their_files_agree(cli, tmp_path):
    Store(tmp_path / "store").add(run(timed(1, 10.4, 0.001, gpu=A100)), run(timed(1, 10, 0.001)))
    cli("export", "scale", "-o", "out")
    files = sorted(tmp_path.glob("out/*/*.json"))
    assert (
        verdicts(cli("compare", "a100", H100, "--json")) == verdicts(cli("compare", *files, "--json")) == {1: "faster"}
    )
    assert "give the full name" in cli("compare", "nvidia", "h100", code=2).stderr


def test_triton_versions_are_sides_and_a_regression_can_fail(cli, tmp_path):
    old = [run(timed(n, 10)) for n in (1, 2, 3, 4)]
    new = [timed(1, 10.8), timed(2, 5), failure(3), timed(4, 20, warning="the card is throttled")]
    Store(tmp_path / "store").add(*old, *(run(each, triton="3.8.0+git1") for each in new))

    def regressed(*args, code):
        found = json.loads(cli("compare", *args, "--json", code=code).stdout)
        return found["b"]["name"], [each["shape"]["N"] for each in found["results"] if each["regressed"]]

    assert regressed("3.6", "triton-3.8", code=0) == ("Triton 3.8.0+git1", [1, 3])
    assert regressed("3.6", "3.8", "--fail-on-regression", "--tolerance", "10%", code=1)[1] == [3]
    assert regressed("3.8", "3.6.0", "--fail-on-regression", "--tolerance", 150, code=0) == ("Triton 3.6.0", [])
    assert "the store has 3.6.0, 3.8.0+git1" in cli("compare", "3.6", "3.7", code=2).stderr


def test_edited_files_and_odd_names_in_markdown(cli, tmp_path):
    def write(name, latencies, value, kernel="<b>*k*"):
        entries = [
            {"dtype": "float16", "shape": {"N": n}, "config": {"MODE": value}, "latency_us": latency, "interval_us": 3}
            for n, latency in enumerate(latencies)
        ]
        (tmp_path / name).write_text(json.dumps({"format": 1, "kernel": kernel, "gpu": "G", "entries": entries}))

    write("a.json", [10, 10, "fast"], "x|y")
    write("b.json", [10.5, 12, 1], "[z](u)\n")
    write("c.json", [1], "z", kernel="other")
    text = cli("compare", "a.json", "b.json", "--markdown").stdout
    assert r"**\<b>\*k\*, float16**" in text and "has no interval" in text
    assert r"| N=0 | 10.0 us | 10.5 us | 0.95x | within noise | MODE x\|y -> \[z\](u)  |" in text
    assert "1 within noise, 1 slower, 1 untimed" in text
    assert "no kernel to compare" in cli("compare", "a.json", "c.json", code=2).stderr
    assert not (tmp_path / "store").exists()
