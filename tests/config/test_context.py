"""These fail if MONAI or python-fire rename the functions or variables that `current_call` looks for."""

import json

import fire
from monai.bundle import ConfigParser, scripts

from mskmri.config import context


def probe(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(context, "record", lambda: calls.append(context.current_call()), raising=False)
    (tmp_path / "configs").mkdir()
    config = {
        "imports": ["$import mskmri"],
        "initialize": [],
        "run": ["$mskmri.config.context.record()"],
    }
    config["initialize"], config["network_def"] = (
        config["run"],
        "$mskmri.config.context.record() or torch.nn.Identity()",
    )
    (tmp_path / "configs/a.json").write_text(json.dumps(config))
    return str(tmp_path / "configs/a.json"), calls


def test_a_command_line_run(tmp_path, monkeypatch):
    file, calls = probe(tmp_path, monkeypatch)
    words = ["--config_file", file, "--folder", "2024_01"]
    fire.Fire(scripts.run, command=words)
    first, later = calls[0], calls[-1]
    assert isinstance(first.parser, ConfigParser) and first.parser["folder"] == 202401
    assert (first.bundle, first.files, first.overrides, first.words) == (tmp_path, (file,), {"folder": 202401}, words)
    assert later.bundle == tmp_path


def test_monais_other_scripts(tmp_path, monkeypatch):
    file, calls = probe(tmp_path, monkeypatch)
    (tmp_path / "model.pt").touch()
    monkeypatch.setattr(scripts, "_export", lambda *_, **__: None)
    scripts.ckpt_export("network_def", tmp_path / "out.ts", tmp_path / "model.pt", config_file=file)
    assert calls and all(call.bundle == tmp_path and call.words is None for call in calls)
