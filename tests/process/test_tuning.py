"""The loop from logging real calls to a new model."""

import json
import logging
import re
from pathlib import Path

import numpy as np
import pytest
from logs import MIDDLE, write_log

import dispatch as dp
from dispatch.cli import main
from dispatch.heuristics.model import perflog
from dispatch.heuristics.tuning import measuring

pytestmark = pytest.mark.usefixtures("threads", "data_folder")


def test_a_loaded_model_replaces_cached_choices(tmp_path, python):
    log = write_log(tmp_path / "log.jsonl", wake=2e-3)
    x = np.ones(500_000, np.float32)
    dp.exp(x)
    path = dp.fit(log, tmp_path / "model.json").path
    dp.load_model(path)
    dp.exp(x)
    assert dp.cache_info().primitives[-1].impl == "numba:serial"
    assert (
        python(
            f"print(dp.describe('{MIDDLE}').impl)", DISPATCH_MODEL=path, OMP_NUM_THREADS=2, DISPATCH_EXCLUDE="opencl"
        ).stdout
        == "numba:serial\n"
    )


def test_a_production_log(tmp_path, caplog):
    x, path = np.ones(5, np.float32), tmp_path / "log.jsonl"
    with dp.perf_log(path):
        for _ in range(3):
            dp.relu(x, post=["sin", "abs", "floor"])
    dp.relu(x)
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert [line["compiled"] for line in lines] == [True, False, False]
    assert (lines[1]["problem"], lines[1]["impl"]) == ("relu x=f32:5 post=sin post=abs post=floor", "numba:serial")
    assert 0 < lines[1]["measured"] < 1

    # A process that was killed in mid-line does not spoil the log for the next.
    path.write_text(path.read_text()[:-30])
    with dp.perf_log(path, sample=0.25, max_bytes=20_000), caplog.at_level(logging.WARNING):
        for _ in range(2000):
            dp.relu(x)
    found = perflog.read(path)
    assert (found.torn, 19_000 < path.stat().st_size <= 20_000, len(caplog.records)) == (0, True, 1)
    assert sum(timing.calls for timing in found.timings.values()) == 1 + 4 * (found.lines - 2)


def test_device_work_is_logged_by_events(tmp_path, device):
    x = dp.to_device(np.ones(500, np.float32))
    with dp.perf_log(tmp_path / "log.jsonl"):
        for _ in range(4):
            x = dp.add(x, 1, impl="opencl")
    assert (np.asarray(dp.add(x, 1, impl="opencl")) == 6).all()
    (timing,) = perflog.read(tmp_path / "log.jsonl").timings.values()
    assert device.facts.hardware in timing.record.hardware
    assert device.timed(lambda: dp.add(x, 1, impl="opencl"))[1](True) > 0


def test_logging_by_the_environment(tmp_path, python):
    done = python("dp.relu(1.0); dp.relu(2.0)", DISPATCH_PERF_LOG="log-{pid}.jsonl", DISPATCH_VERBOSE=1)
    (path,) = tmp_path.glob("log-[0-9]*.jsonl")
    assert perflog.read(path).lines == len(re.findall(r"dispatch: numba:serial .* relu x=float", done.stderr)) == 2


def test_ctrl_c_loses_no_timing(data_folder, monkeypatch):
    times = iter([{"numba:serial": 1e-6}] * 3)

    def race(calls):
        return next(times, None) or (_ for _ in ()).throw(KeyboardInterrupt)

    monkeypatch.setattr(measuring, "race", race)
    with dp.exclude("opencl"):
        result = dp.calibrate(problems=[f"relu x=f32:{size}" for size in range(5, 50)])
    assert (result.interrupted, result.lines, perflog.read(data_folder / "calibration.jsonl").lines) == (True, 3, 3)


def test_the_commands_of_the_loop(tmp_path, capsys):
    def run(*words):
        assert main([*map(str, words), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    production, replayed = tmp_path / "production.jsonl", tmp_path / "replayed.jsonl"
    with dp.exclude("opencl"):
        with dp.perf_log(production):
            for size in (10, 50_000) * 3:
                dp.exp(np.ones(size, np.float32))
        assert run("warm", production)["problems"] == run("replay", production, "-o", replayed)["problems"] == 2
        assert {row["best"] for row in run("report", production)["rows"]} == {None}
        report = run("report", production, replayed, "--plots", tmp_path / "plots")
        assert all(row["best"] for row in report["rows"])
        assert all(Path(path).read_bytes().startswith(b"\x89PNG") for path in report["plots"])
        assert run("explain", "exp", "x=f32:10")["choice"] == "numba:serial"
        (bench,) = run("bench", "exp x=f32:10")
        assert [bool(row["measured"]) for row in bench["candidates"]][:3] == [True] * 3
        assert run("calibrate", "--budget", 0.5, "--ops", "exp", "-o", tmp_path / "model.json")["lines"] > 1
    assert run("devices")[0]["threads"] == 2
    for words in (["devices"], ["report", production], ["bench", "exp", "x=f32:3", "exp", "x=f32:4"]):
        with dp.exclude("opencl"):
            assert main(list(map(str, words))) == 0
