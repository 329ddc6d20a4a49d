"""`tuner search --cluster` as a user runs it: over TLS, on the interpreter, with files that no worker can read."""

import datetime
import json
import os
import re
import socket
import ssl
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from typer.testing import CliRunner

from tuner.cli.main import app
from tuner.core.errors import TunerError
from tuner.search.journal import Journal

from .rig import launcher

FILES = {
    "spaces/scale.toml": '[values]\nWAY = ["mul", "add", "wrong"]\n',
    "ops/study.toml": '[[kernels]]\ntarget = "scale.py:scale"\nshapes_file = "shapes.csv"\n',
    "ops/shapes.csv": "N\n24\n",
    "ops/ways.py": "WAYS = {'mul': lambda x: 2 * x, 'add': lambda x: x + x, 'wrong': lambda x: 3 * x}\n",
    "ops/scale.py": """
import torch, tuner
from ways import WAYS

@tuner.template(
    space="../spaces/scale.toml", default={"WAY": "mul"}, shapes="study.toml", shape=lambda x: {"N": x.numel()},
    inputs=lambda N, dtype, device: (torch.randn(N, dtype=dtype, device=device),), reference=lambda x: 2 * x,
)
def scale(x, *, config):
    return WAYS[config["WAY"]](x)
""",
}


def tls_settings(file):
    """As in docs/cluster.md: one self-signed certificate that every party holds and trusts."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "tuner")]), datetime.timedelta(1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    file.write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem) + secret)
    names = ["CA_FILE", "SCHEDULER__CERT", "WORKER__CERT", "CLIENT__CERT"]
    settings = {f"DASK_DISTRIBUTED__COMM__TLS__{name}": str(file) for name in names}
    return settings | {"DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION": "True"}


def test_the_manuals_shell_lines_give_those_settings(tmp_path):
    manual = (Path(__file__).parents[2] / "docs/cluster.md").read_text()
    [lines] = re.findall(r"```sh\n(export \w+REQUIRE_ENCRYPTION.*?)```", manual, re.DOTALL)
    home = tmp_path / "my home"
    home.mkdir()
    printed = subprocess.check_output(["sh", "-c", f"{lines}/usr/bin/env"], env={"HOME": str(home)}, text=True)
    exported = dict(line.split("=", 1) for line in printed.splitlines() if line.startswith("DASK"))
    assert exported == tls_settings(home / "cluster.pem")


def test_a_users_template_over_tls(cli, tmp_path):
    project, older, tls = tmp_path / "my project", tmp_path / "older", tls_settings(tmp_path / "cluster.pem")
    for name, text in FILES.items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(text)
    (older / "triton-1.0.0.dist-info").mkdir(parents=True)
    (older / "triton-1.0.0.dist-info/METADATA").write_text("Name: triton\nVersion: 1.0.0\n")

    with launcher.LoopbackCluster(os.environ | tls | {"FENCE_HIDDEN": str(project)}, "tls") as cluster:
        cluster.add_worker()
        cluster.add_worker("--no-nanny", PYTHONPATH=f"{older}{os.pathsep}{os.environ['PYTHONPATH']}")
        cluster.wait_for(2)
        done = cli(
            "search", "my project/ops/scale.py:scale", "--cluster", cluster.address, "--gpu", "cpu", "--json", **tls
        )

        stranger = ssl.create_default_context(cafile=tmp_path / "cluster.pem")  # with no certificate of its own
        stranger.check_hostname = False
        port = int(cluster.address.rpartition(":")[2])
        with suppress(ssl.SSLError, ConnectionError), socket.create_connection(("127.0.0.1", port), 60) as line:
            assert stranger.wrap_socket(line).recv(1) == b""  # a party that is let in is greeted
        assert not list(cluster.folder.glob("tuner-*"))

    (result,) = json.loads(done.stdout)["results"]
    assert (result["status"], result["shape"], result["trials"]) == ("ok", {"N": 24}, 3)
    assert [(r["config"], r["status"]) for r in result["rejected"]] == [({"WAY": "wrong"}, "wrong")]
    (refusal,) = [line for line in done.stderr.splitlines() if "refused" in line]
    assert "worker tls://127.0.0.1:" in refusal
    assert "it has Triton 1.0.0, not 3." in refusal
    assert "tuner export 'my project/ops/scale.py:scale'" in done.stderr
    origins = {(origin.template, origin.file) for origin, _ in Journal(tmp_path / "store").read()}
    assert origins == {("scale:scale", str(project / "ops/scale.py"))}


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--devices", "0", "--cluster", "127.0.0.1:1"], "only one of --devices and --cluster"),
        (["--devices", "0-3"], "--devices takes all, or card numbers"),
        (["--devices", ""], "--devices takes all, or card numbers"),
        (["--devices", "0,1"], "--devices names card 0; found no GPU"),
        (["--devices", "all", "--gpu", "h100"], "no GPU was found. Try --gpu cpu"),
        (["--cluster", ""], "needs an address"),
    ],
)
def test_a_mistake_is_named(args, message, monkeypatch):
    monkeypatch.setattr("tuner.cluster.node.find_cards", list)
    with pytest.raises(TunerError, match=message):
        CliRunner().invoke(app, ["search", "matmul", *args], catch_exceptions=False)


def test_a_local_search_needs_no_dask(python):
    imports = "import sys, tuner.cli.main, tuner.api.tune, tuner.cluster.manager"
    python("-c", f"{imports}; sys.exit('distributed' in sys.modules or 'dask' in sys.modules)")
