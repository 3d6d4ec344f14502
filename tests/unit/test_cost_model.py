"""Perf logs, fitting and models. Timings are written by the tests, so that none depends on a clock."""

import itertools
import json
import math
import re
import tracemalloc
from contextlib import closing, suppress

import pytest
import strategies
from conftest import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st
from logs import MIDDLE, SIZES, write_log

import dispatch as dp
from dispatch.cli import main
from dispatch.core import host
from dispatch.core.device import DeviceFacts
from dispatch.eager import text
from dispatch.heuristics.model import costs, perflog, store
from dispatch.heuristics.model.pricing import Pricer
from dispatch.heuristics.tuning import measuring, onednn, plotting
from dispatch.selection import registry

DATA = ROOT / "tests" / "data"
pytestmark = pytest.mark.usefixtures("threads", "data_folder")


@pytest.fixture
def log(tmp_path):
    return write_log(tmp_path / "log.jsonl", wake=2e-3)


def test_other_timings_flip_the_choice(tmp_path, log, data_folder):
    assert dp.describe(MIDDLE).impl == "numba:parallel"
    result = dp.fit(log)
    assert (result.accepted, result.path) == (True, data_folder / "model.json")
    assert result.verdicts[0].after.share > 0.98 > result.verdicts[0].before.share
    assert (dp.describe(MIDDLE).impl, dp.describe("exp x=f32:900000000").impl) == ("numba:serial", "numba:parallel")
    first = result.path.read_text()
    assert dp.fit(write_log(tmp_path / "quick.jsonl")).accepted
    assert dp.describe(MIDDLE).impl == "numba:parallel"
    assert (data_folder / "model.previous.json").read_text() == first


def test_a_log_that_saw_little_changes_little(tmp_path, log):
    dp.fit(log)
    before = dp.describe(MIDDLE).choice.seconds
    dp.fit(write_log(tmp_path / "one.jsonl", sizes=[500_000], impls=["numba:serial"], slowdown=20))
    assert before <= dp.describe(MIDDLE).choice.seconds < 2 * before


def test_a_fit_that_chooses_worse_is_refused(tmp_path, data_folder, capsys):
    installed = dp.fit(write_log(tmp_path / "good.jsonl")).path.read_text()
    # Both were timed on a few problems. On many more, the parallel kernel ran alone while the machine was overloaded.
    path = write_log(tmp_path / "bad.jsonl", sizes=SIZES[20:23])
    write_log(path, sizes=[size + n for size in SIZES for n in (1, 2, 3)], impls=["numba:parallel"], slowdown=30)
    assert main(["fit", str(path)]) == 1
    assert "refused" in capsys.readouterr().out
    assert (data_folder / "model.json").read_text() == installed


def test_logs_of_several_machines_fit_apart(tmp_path, log):
    name = dp.core.host.facts().name
    other = write_log(tmp_path / "other.jsonl")
    other.write_text(other.read_text().replace(name, "another processor"))
    result = dp.fit([log, other])
    assert set(result.model.hardware) == {f"cpu: {name}", "cpu: another processor"}
    assert dp.describe(MIDDLE).impl == "numba:serial"


@pytest.mark.parametrize("wins", [False, True])
def test_opencl_on_the_hosts_own_cores_is_chosen_only_once_it_was_seen_to_win(tmp_path, wins):
    facts = DeviceFacts("a driver for the CPU", "cpu", 2, 256, 1 << 15, 1 << 30, True, True, True)
    path = write_log(tmp_path / "log.jsonl")
    with closing(perflog.Writer(path)) as writer:
        for timing in perflog.read(path).timings.values():
            work = [costs.Work(facts, "opencl", 1, {"calls": 1}), costs.Work(facts, "transfer", 1, {"uploads": 1})]
            writer.write(
                timing.record._replace(impl="opencl:direct", threads=1, work=work).opening(), 1e-6 if wins else 1
            )
    assert dp.fit(path).accepted
    assert (store.pricer().objection(facts) is None) == wins


def test_timings_of_another_revision_are_left_out(log):
    lines = log.read_text().splitlines(keepends=True)
    log.write_text("".join([*lines, *(re.sub(r'"revision":\d+', '"revision":0', line) for line in lines[:3])]))
    assert dp.fit(log).skipped == {"of other kernel revisions": 3}


SAVED_AS = {
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n"),
    "sorted keys": lambda text: "\n".join(json.dumps(json.loads(line), sort_keys=True) for line in text.splitlines()),
    "two joined": lambda text: "\ufeff" + text + "\ufeff" + text,
    "torn": lambda text: text + text[:50],
}


@pytest.mark.parametrize("change", SAVED_AS)
def test_a_log_as_people_save_it_fits_like_a_clean_one(tmp_path, log, change):
    clean = dp.fit(log, tmp_path / "clean.json").path.read_text()
    log.write_bytes(SAVED_AS[change](log.read_text()).encode())
    result = dp.fit(log, tmp_path / "other.json")
    assert result.path.read_text() == clean
    assert result.skipped == ({"torn": 1} if change == "torn" else {})


@pytest.mark.parametrize(
    ("pattern", "replacement", "cause"),
    [
        (r'"measured":[^,]*', '"measured":-1', ">= 0.0 - at `$.measured`"),
        (r'"measured":[^,]*', '"measured":NaN', ">= 0.0 - at `$.measured`"),
        (r'"measured":[^,]*', '"measured":"1"', "Expected `float`, got `str` - at `$.measured`"),
        (r'"impl":[^,]*,', "", "missing required field `impl`"),
        (r'"calls":1\.0', '"calls":-1', "'calls' >= 0.0 and < 1e+30, got -1.0 - at `$.work[0]"),
        (r'"cpu":', '"gpu":', "missing required field `cpu` or `device`"),
        ('"version":1', '"version":2', "a newer release wrote it"),
        (r"\}$", "", "not JSON"),
        (r".+", "[" * 5000, "not JSON"),
        (r".+", "7", "Expected `object`"),
        (r".+", "x" * (1 << 20), "longer than the limit"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_line_is_named_and_the_model_stays(log, data_folder, capsys, pattern, replacement, cause):
    lines = log.read_text().splitlines()
    lines[2] = re.sub(pattern, replacement, lines[2])
    log.write_text("\n".join(lines))
    assert main(["fit", str(log)]) == 1
    assert re.search(f"{re.escape(str(log))}, line 3: .*{re.escape(cause)}", capsys.readouterr().err)
    assert not data_folder.exists()


def test_an_empty_log_and_an_output_that_is_an_input(tmp_path, log):
    (tmp_path / "empty").write_text("\n")
    with pytest.raises(dp.FormatError, match="empty"):
        dp.fit(tmp_path / "empty")
    with pytest.raises(ValueError, match="would be overwritten"):
        dp.fit(log, log)


def test_a_damaged_or_newer_model_is_named(tmp_path):
    good, path = store.shipped().to_json(), tmp_path / "model.json"
    for content, cause in (
        (good[:300], r", line \d+: not a model"),
        (good.replace('"version": 1', '"version": 2'), ".*newer release"),
        ("[]", ".*Expected `object`"),
    ):
        path.write_text(content)
        with pytest.raises(dp.FormatError, match=f"model.json{cause}"):
            dp.load_model(path)
    path.write_text("\ufeff" + good.replace("\n", "\r\n"))
    assert costs.read(path).to_json() == good


def test_files_of_format_version_1_open_whole():
    found, stored = perflog.read(DATA / "log-version-1.jsonl"), DATA / "model-version-1.json"
    assert (found.lines, len(found.timings)) == (4, 4)
    assert json.loads(costs.read(stored).to_json()) == json.loads(stored.read_text())


def test_reading_takes_memory_for_the_problems_and_not_for_the_lines(tmp_path):
    path = write_log(tmp_path / "log.jsonl", sizes=SIZES[:2])
    path.write_text(path.read_text() * 5000)
    tracemalloc.start()
    found = perflog.read(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (found.lines, peak < path.stat().st_size / 50) == (30_000, True)


def test_one_disturbed_burst_does_not_change_a_timing():
    bursts = {"a": itertools.chain([1e-3] * 4, [0.5], itertools.repeat(1e-3)), "b": itertools.repeat(2e-3)}
    assert measuring.race({"a": "a", "b": "b"}, timer=lambda name, count: next(bursts[name])) == {"a": 1e-3, "b": 2e-3}


def test_the_report_counts_what_a_better_choice_would_save(tmp_path):
    path = write_log(tmp_path / "log.jsonl", sizes=[1_000_000], wake=0)
    for _ in range(9):
        write_log(path, sizes=[1_000_000], impls=["numba:serial"])
    (row,) = dp.report(path).rows
    assert (row.impl, row.calls, row.best, row.saving) == ("numba:serial", 10, "numba:parallel", pytest.approx(5e-3))
    assert plotting.crossovers(list(zip([1, 2, 3, 4, 9, 10, 11], "abaabbb", strict=True))) == [(6, "b")]


def test_a_log_and_a_model_with_implementations_that_are_gone_still_serve(tmp_path, log):
    lines = log.read_text().splitlines(keepends=True)
    log.write_text("".join([*lines, *(line.replace("numba:serial", "numba:blas-serial") for line in lines[::2])]))
    result = dp.fit(log)
    assert (result.accepted, result.lines, result.skipped) == (True, len(lines) * 3 // 2, {})
    assert "numba:blas-serial" in result.path.read_text()
    assert dp.describe("matmul a=f32:500x500 b=f32:500x500").impl.startswith("numba:tiled")


def test_the_shipped_models_price_every_implementation_at_its_revision():
    revisions = {name: impl.revision for name, impl in registry.everything().items()}
    for entry in store.shipped().hardware.values():
        assert all(cost.revision == revisions.get(name, 1) for name, cost in entry.costs.items()), entry.facts
        assert set(entry.costs) <= {*revisions, "opencl", "transfer"}


@settings(max_examples=150)
@given(st.sampled_from(list(strategies.FAMILIES)).flatmap(strategies.problems))
def test_the_text_form_names_the_problem_whole(problem):
    written = dp.describe(problem).problem
    again = dp.describe(str(written)).problem
    assert (again.steps, str(again), again.result.shape) == (written.steps, str(written), written.result.shape)


def mutated(samples):
    junk = st.sampled_from(
        [
            "",
            " ",
            ",",
            ":",
            "=",
            "x",
            "-",
            "0",
            "9" * 25,
            '"',
            "{",
            "]",
            "null",
            "1e999",
            "\0",
            "é",
            "post=",
            "__import__('os')",
        ]
    )

    def apply(sample, edits):
        for place, length, new in edits:
            start = int(place * len(sample))
            sample = sample[:start] + new + sample[start + length :]
        return sample

    return st.builds(
        apply,
        st.sampled_from(samples),
        st.lists(st.tuples(st.floats(0, 1), st.integers(0, 6), junk), min_size=1, max_size=3),
    )


@settings(max_examples=500)
@given(mutated(strategies.EVERY_PATH))
def test_fuzzed_problem_text(problem):
    try:
        call = text.parse(problem)
    except dp.FormatError:
        return
    with dp.exclude("opencl"):
        try:
            descriptor = call.describe()
        except (ValueError, TypeError) as error:
            # A refusal names the op. Any other error is a bug of ours.
            assert str(error).startswith(f"{call.op}: ")
        else:
            assert descriptor.impl


@pytest.mark.parametrize(
    ("name", "read"),
    [("log-version-1.jsonl", perflog.read), ("model-version-1.json", costs.read), ("pytorch_onednn.log", onednn.read)],
)
@settings(max_examples=150)
@given(data=st.data())
def test_fuzzed_files(tmp_path, name, read, data):
    (tmp_path / name).write_text(
        data.draw(mutated([(DATA / name).read_text()[-3000:] if "onednn" in name else (DATA / name).read_text()]))
    )
    with suppress(dp.FormatError):
        assert read(tmp_path / name)


def test_facts_can_grow_without_spoiling_stored_files(tmp_path, log):
    """A later release may add facts. This one has `backend`, which files of version 1 lack."""
    stored = store.shipped()
    assert "backend" not in stored.to_json()
    assert {entry.facts.backend for entry in stored.hardware.values() if type(entry.facts) is DeviceFacts} == {"opencl"}
    before = perflog.read(log).timings.keys()
    for path, content in ((log, log.read_text()), (tmp_path / "model.json", stored.to_json())):
        path.write_text(content.replace('"vector_bytes"', '"has_amx": true, "vector_bytes"'))
    assert perflog.read(log).timings.keys() == before
    assert costs.read(tmp_path / "model.json").to_json() == stored.to_json()


def test_a_term_that_the_model_lacks_comes_from_the_shipped_one_or_is_unpriced():
    facts = host.facts()
    own = costs.Model({facts.hardware: costs.Hardware(facts, 2, {"numba:serial": costs.Cost(1, {"calls": 7.0})})})
    pricer = Pricer(own, store.shipped(), 2)

    def seconds(**terms):
        return pricer.seconds(costs.Work(facts, "numba:serial", 1, terms))

    assert 7 == seconds(calls=1) == seconds(calls=1, unheard_of=0) < seconds(calls=1, bytes=1e9) < 8
    assert seconds(calls=1, unheard_of=1) == math.inf
