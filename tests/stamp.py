"""Keeping the shipped models in step with the terms. After a refit: python tests/stamp.py --renew

A stamp is a digest of the terms of many problems, and one of the shipped models. A test compares it with the recorded
one, and that can be renewed for other terms only once the models have changed too.
"""

import hashlib
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path

from dispatch.core import host
from dispatch.core.desc import HOST
from dispatch.core.device import DeviceFacts
from dispatch.core.op import OPS
from dispatch.core.problem import Problem
from dispatch.eager import text
from dispatch.heuristics.model import store
from dispatch.heuristics.model.costs import TRANSFER, Model, Work
from dispatch.heuristics.model.pricing import Pricer
from dispatch.heuristics.tuning import workloads
from dispatch.impls.numba.planning import arrange
from dispatch.selection import adapter, registry
from dispatch.tensor import transfers

RECORD = Path(__file__).parent / "data" / "stamp.txt"
#: Terms depend on the hardware, so the stamp's are worked out for these, whatever machine it runs on.
_CPU = host.HostFacts("a CPU", vector_bytes=64, l2_bytes=1 << 20, l3_bytes=32 << 20)
_GPU = DeviceFacts("a GPU", "gpu", 132, 1024, 48 << 10, 1 << 34, fp64=True, exact_divide=True, shares_memory=False)


def _work_of(problem: Problem) -> Iterator[Work]:
    for impl in (*registry.on_host(16), *registry.on_device(_GPU, None)):
        route = adapter.find_route(impl, problem, "gpu" if impl.device_facts else HOST)
        if problem.op in impl.ops and not isinstance(route, str) and impl.unsupported(route.problem) is None:
            for group in impl.split_terms(route.problem, impl.terms(route.problem)):
                yield Work(impl.device_facts or _CPU, *group)
    here, there = problem.result, problem.result._replace(device="gpu")
    yield from (Work(_GPU, TRANSFER, 1, transfers.terms(*ends, _GPU, True)) for ends in ((here, there), (there, here)))


def drawn_work() -> list[Work]:
    """That of every implementation, on each op's samples and on problems like those of a calibration."""
    samples = [sample for _, op in sorted(OPS.items()) for sample in op.cases.samples]
    calls = map(text.parse, [*samples, *itertools.islice(workloads.drawn(0), 200)])
    return [work for call in calls for work in _work_of(call.describe().problem)]


def unpriced(work):
    pricer = Pricer(Model(), store.shipped(), 16)
    return {(w.cost, name) for w in work for name, n in w.terms.items() if n and name not in (pricer.rates(w) or ())}


def stamp(work):
    terms = [(w.cost, w.revision, sorted((name, f"{n:.4g}") for name, n in w.terms.items() if n)) for w in work]
    return [hashlib.sha256(content.encode()).hexdigest() for content in (repr(terms), store.shipped().to_json())]


if __name__ == "__main__":
    # Planning remembers what it works out from these, which is why this is a process of its own.
    host.facts, arrange.vector_bytes = lambda: _CPU, lambda: _CPU.vector_bytes
    work, recorded = drawn_work(), RECORD.read_text().split()
    terms, models = stamp(work)
    if lacking := unpriced(work):
        sys.exit(f"The shipped models lack the terms {sorted(lacking)}. Refit them, as perf_models/README.md says.")
    if terms != recorded[0] and models == recorded[1]:
        sys.exit("The terms have changed, and the shipped models have not. Refit them, as perf_models/README.md says.")
    if "--renew" in sys.argv:
        RECORD.write_text(f"{terms}\n{models}\n")
    elif [terms, models] != recorded:
        sys.exit("The shipped models have changed. If they are fitted to these terms: python tests/stamp.py --renew")
