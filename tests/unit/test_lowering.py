"""Each op's launches, interpreted in NumPy, against the reference. And the verifier."""

import pytest
import strategies
from hypothesis import given, settings
from hypothesis import strategies as st
from interpreter import Interpreter

import dispatch as dp
from dispatch.core.device import DeviceFacts
from dispatch.core.dtypes import F16, F32, I32
from dispatch.eager import text
from dispatch.impls.ir.expr import Expr, apply, cast
from dispatch.impls.ir.program import Program
from dispatch.impls.ir.verifier import InvalidProgram
from dispatch.impls.lowering.lowered import memoised
from dispatch.impls.numba.planning.arrange import CPU
from dispatch.impls.opencl.planning.arrange import Gpu
from dispatch.testing import comparing, samples

GPU = DeviceFacts("a GPU", "gpu", 16, 1024, 48 << 10, 1 << 32, True, True, False)


@pytest.fixture(scope="module", autouse=True)
def interpreters():
    """One for the choices of each target. The steps around them are left to the reference."""
    targets = {"cpu": CPU, "whole": Gpu(GPU, 256, splits=False), "split": Gpu(GPU, 4, splits=True)}
    registrations = [dp.register(Interpreter(*each)) for each in targets.items()]
    yield [f"interpreter:{name}" for name in targets]
    for registration in registrations:
        registration.undo()


@pytest.fixture(autouse=True)
def helpers_on_the_reference():
    with dp.exclude("numba"):
        yield


@pytest.mark.parametrize("op", sorted(Interpreter.ops))
def test_the_samples(op, interpreters):
    for sample in samples.of(op):
        assert comparing.compare(text.parse(sample), interpreters) == {}, sample


@pytest.mark.parametrize("kind", strategies.LOWERED)
@settings(max_examples=25)
@given(data=st.data())
def test_random_problems(kind, interpreters, data):
    call = text.parse(data.draw(strategies.problems(kind, "", 5000)))
    assert comparing.compare(call, interpreters) == {}


@pytest.mark.parametrize("kind", strategies.LOWERED)
@settings(max_examples=15)
@given(data=st.data())
def test_random_graphs(kind, interpreters, data):
    call = text.parse(data.draw(strategies.graphs(kind, "", 2000)))
    problem = call.describe("reference").problem
    assert text.parse(str(problem)).describe("reference").problem == problem
    assert comparing.compare(call, interpreters) == {}


def early_fold(program, x):
    stage = program.stage()
    return stage.fold("sum", x - stage.fold("max", x))


BREACHES = {
    "there is no add from \\(float32, int32\\)": lambda program, x: Expr("add", (x, cast(x, I32)), F32),
    "there is no exp from \\(int32\\)": lambda program, x: apply("exp", cast(x, I32)),
    "there is no mul from \\(float16": lambda program, x: cast(x, F16) * cast(x, F16),
    "there is no cosh": lambda program, x: apply("cosh", x),
    "does not match its slot": lambda program, x: Expr("load", (), I32, 0),
    "there is no fold 'median'": lambda program, x: program.stage().fold("median", x),
    "a term of stage 0 uses a fold that has no value yet": early_fold,
    "a stored value uses a param": lambda program, x: Expr("param", (), F32),
    "each of its output slots once": lambda program, x: [program.slot("forgotten", F32, "store"), x][1],
}


@pytest.mark.parametrize("message", BREACHES)
def test_the_verifier_names_the_breach(message):
    @memoised
    def build(make):
        program = Program()
        program.store("result", make(program, program.load(0, F32)))
        return program

    assert build(lambda program, x: x - program.stage().fold("max", x)).stages
    with pytest.raises(InvalidProgram, match=message):
        build(BREACHES[message])
