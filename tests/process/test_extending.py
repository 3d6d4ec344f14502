"""A new op is its definition, its reference and its lowering, and nothing else."""

import shutil

from conftest import ROOT

FRAME = {
    "dispatch/ops/movement.py": """

def _frame(args):
    x, width = args.tensors["x"], integers(args.attrs["width"], "frame: width")[0]
    return moved(args, tuple([size + 2 * width for size in x.shape]), x, ("width", width))


_FRAME = movement(
    "frame",
    "x",
    "width",
    _frame,
    Cases([f"frame x={ROWS} width=3"], lambda parts: f"frame x={parts.tensor(parts.matrix())} width=1", "movement"),
)
__all__ += ["frame"]


def frame(x, width, *, post=None, dtype=None, out=None, impl=None):
    return call(_FRAME, (x,), (width,), post, dtype, out, impl)
""",
    "impls/reference/movement.py": """
FUNCTIONS["frame"] = lambda x, width: np.pad(x, width)
""",
    "impls/lowering/movement.py": """
from dispatch.impls.ir.expr import const
from dispatch.impls.lowering.epilogue import OpProgram
from dispatch.impls.lowering.lowered import memoised


@memoised
def _border_program(signature):
    program = OpProgram(signature)
    program.lead_with_result()
    return program.finish(const(0, program.accumulator))


def frame(lowered):
    x, views = lowered.problem.operands[0], step_views(lowered, 1)
    lowered.launch(_border_program(lowered.signature), lowered.problem.result.shape, views)
    for axis in range(x.ndim):
        views = {name: view.starting_at(axis, lowered.attrs["width"]) for name, view in views.items()}
    lowered.launch(copy_program(lowered.signature, 0), x.shape, views | {0: lowered.operand(0)})


LOWERINGS["frame"] = Lowering(frame)
""",
}


#: The largest element of each row, and where it is.
TOP = {
    "dispatch/ops/reductions.py": """

def _top(args):
    x = args.tensors["x"]
    where = Outcome(x.shape[:-1], dtypes.I64, dtypes.I64, None, largest=x.shape[-1] - 1)
    return Outcome(x.shape[:-1], x.dtype, x.dtype, None, further=[where])


_CASES = Cases([f"top x={ROWS}"], lambda parts: f"top x={parts.tensor(parts.matrix())}")
_TOP = define(Op("top", "reduction", ("x",), (), _top, _CASES, further_results=("indices",)))
__all__ += ["top"]


def top(x, *, post=None, dtype=None, out=None, impl=None):
    return call(_TOP, (x,), (), post, dtype, out, impl)
""",
    "impls/reference/reductions.py": """
FUNCTIONS["top"] = lambda x: (x.max(-1), x.argmax(-1))
""",
    "impls/lowering/reductions.py": """

@memoised
def _top_program(signature):
    program = OpProgram(signature)
    program.stores_elements = False
    best, where = _extreme(program, "max", program.operand("x"), program.load("position", I32, "index"))
    index = dict(program.step.args)["indices"]
    program.store(index, cast(where, signature.dtypes[index]))
    return program.finish(best)


def top(lowered):
    x, index = lowered.problem.operands[0], dict(lowered.step.args)["indices"]
    views = step_views(lowered, 1) | {index: lowered.operand(index)}
    views = {name: view.placed(range(x.ndim - 1), x.ndim) for name, view in views.items()}
    views |= {0: lowered.operand(0), "position": View(NO_MEMORY, 0, (0,) * (x.ndim - 1) + (1,))}
    lowered.launch(_top_program(lowered.signature), x.shape, views, [x.ndim - 1])


LOWERINGS["top"] = Lowering(top)
""",
}


def copy_with(additions, folder):
    shutil.copytree(ROOT / "dispatch", folder / "copy" / "dispatch", ignore=shutil.ignore_patterns("__pycache__"))
    for name, addition in additions.items():
        with (folder / "copy" / "dispatch" / name.removeprefix("dispatch/")).open("a") as file:
            file.write(addition)
    return str(folder / "copy")


def test_adding_an_op_touches_three_files(python, device, tmp_path):
    code = """
        import itertools
        from dispatch.heuristics.tuning import workloads
        assert "frame" in dp.__all__ and dp.frame(np.float32([1, 2]), 1, post=("add", 1)).tolist() == [1, 2, 3, 1]
        problem = "frame x=f32:1x6x4x4:nc4hw4 width=2 post=exp"
        assert str(dp.describe(problem).problem) == problem and dp.describe(problem).choice.seconds < 1
        assert all(dp.testing.check(impl, ["frame"], drawn=False) == 2 for impl in ("reference", "numba", "opencl"))
        assert any(problem.startswith("frame ") for problem in itertools.islice(workloads.drawn(0), 500))
    """
    python(code, PYTHONPATH=copy_with(FRAME, tmp_path))


def test_so_does_one_with_several_results(python, device, tmp_path):
    code = """
        import pickle, pytest
        from functools import partial

        class Top(dp.Implementation):
            name, ops = "mine:top", ["top"]

            def terms(self, problem):
                return {"calls": 1}

            def build(self, problem):
                return lambda x, indices, out: (np.copyto(indices, x.argmax(-1)), np.copyto(out, x.max(-1)))

        dp.register(Top())
        x, each = np.float32([[1, 5, 2], [7, 3, 7]]), np.float32([10, 20])
        for impl in ("reference", "numba", "opencl", "mine"):
            assert dp.testing.check(impl, ["top"], drawn=False) == 2
            for given in (x, dp.to_device(x)):
                post = [("add", each), ("multiply", 2)]
                primitive = pickle.loads(pickle.dumps(dp.describe("top", given, post=post, impl=impl).create()))
                for run in (partial(dp.top, given, post=post, impl=impl), partial(primitive, given, each)):
                    first, second = run(), run()
                    # The second pair is strided.
                    outs = [[dp.empty(n, kind, given.device)[:: n // 2] for kind in ("f4", "i8")] for n in (2, 4)]
                    assert first[1] is not second[1] and all(run(out=out) is out for out in outs)
                    for values, indices in (first, *outs):
                        assert (values.device, indices.device, indices.dtype) == (given.device, given.device, "i8")
                        assert np.asarray([values, indices]).tolist() == [[30, 54], [1, 0]]

        whole, swapped = x.astype("i8"), np.empty(2, ">i4")
        dp.top(whole, out=(swapped, whole[:, 1]))
        assert (swapped.tolist(), whole[:, 1].tolist()) == ([5, 7], [1, 0])
        problem = "top x=f32:2x3 post=add b=f32:2 out=f32:2 out=i32:2:s2"
        assert str(dp.describe(problem).problem) == problem
        for out, message in [
            (each, "a tuple with an array or tensor for each of the 2 results"),
            ((each, [0, 0]), "out.1. must be an array"),
            ((each, np.empty(3, int)), "out.1. has shape"),
            ((each, np.empty(2, "i1")), "out.1. is int8, which cannot hold every index"),
            ((each, each.view("i4")), "out and indices share memory"),
        ]:
            with pytest.raises((TypeError, ValueError), match=message):
                dp.top(np.zeros((2, 300), "f4"), out=out)
    """
    python(code, PYTHONPATH=copy_with(TOP, tmp_path))
