import json
import subprocess
import sys
from pathlib import Path

from harness.cluster import ROOT
from headrace_gateway import server
from headrace_gateway.app import describe
from headrace_gateway.settings import GatewaySettings

DESCRIPTION = ROOT / "openapi" / "openapi.json"


def test_the_description_is_current():
    advice = "run: python -m headrace_gateway.app > openapi/openapi.json"
    assert json.loads(DESCRIPTION.read_text()) == describe(), advice


def test_schemathesis_finds_no_server_error(gateway, tmp_path):
    """Every model is made the served one, so that requests get as far as the worker."""
    text = DESCRIPTION.read_text()
    description = json.loads(text)
    for schema in description["components"]["schemas"].values():
        if "model" in schema.get("properties", {}):
            schema["properties"]["model"] = {"const": "cheap"}
            if "n" in schema["properties"]:
                schema["properties"]["n"]["maximum"] = 2
    (path := tmp_path / "openapi.json").write_text(json.dumps(description))
    options = (
        "--checks not_a_server_error --phases fuzzing --max-examples 25 --seed 1 "
        "--suppress-health-check all"
    )
    command = [Path(sys.executable).with_name("schemathesis"), "run", path, "--url", gateway.url]
    command += ["--header", "Authorization: Bearer key", *options.split()]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_listening_beyond_loopback_without_a_key_warns(monkeypatch, caplog):
    monkeypatch.setattr(server, "is_loopback", lambda listener: False)
    for keys, warnings in (((), 1), (("key",), 1)):
        server.GatewayServer(GatewaySettings("redis://127.0.0.1:1", port=0, api_keys=keys))
        assert caplog.text.count("Set --api-key") == warnings
