"""A new op is its definition, its reference and its lowering, and nothing else."""

import shutil

from conftest import ROOT

ADDITIONS = {
    "dispatch/ops/movement.py": """

def _pad(args):
    x, width = args.tensors["x"], integers(args.attrs["pad_width"], "pad: pad_width")[0]
    return _moved(args, tuple([size + 2 * width for size in x.shape]), x, ("pad_width", width))


_PAD = _movement(
    "pad",
    "x",
    "pad_width",
    _pad,
    Cases([f"pad x={ROWS} pad_width=3"], lambda parts: f"pad x={parts.tensor(parts.matrix())} pad_width=1", "movement"),
)
__all__ += ["pad"]


def pad(x, pad_width, *, post=None, dtype=None, out=None, impl=None):
    return call(_PAD, (x,), (pad_width,), post, dtype, out, impl)
""",
    "impls/reference/movement.py": """
FUNCTIONS["pad"] = lambda x, pad_width: np.pad(x, pad_width)
""",
    "impls/lowering/movement.py": """

@memoised
def _border_program(signature):
    program = OpProgram(signature)
    program.lead_with_result()
    return program.finish(const(0, program.accumulator))


def pad(lowered):
    x, views = lowered.problem.operands[0], step_views(lowered, 1)
    lowered.launch(_border_program(lowered.signature), lowered.problem.result.shape, views)
    for axis in range(x.ndim):
        views = {name: view.starting_at(axis, lowered.attrs["pad_width"]) for name, view in views.items()}
    lowered.launch(copy_program(lowered.signature, 0), x.shape, views | {0: lowered.operand(0)})


from dispatch.impls.ir.expr import const

LOWERINGS["pad"] = Lowering(pad)
""",
}


def test_adding_an_op_touches_three_files(python, device, tmp_path):
    copy = tmp_path / "copy"
    shutil.copytree(ROOT / "dispatch", copy / "dispatch", ignore=shutil.ignore_patterns("__pycache__"))
    for name, addition in ADDITIONS.items():
        with (copy / "dispatch" / name.removeprefix("dispatch/")).open("a") as file:
            file.write(addition)
    code = """
        import itertools
        from dispatch.heuristics.tuning import workloads
        assert "pad" in dp.__all__ and dp.pad(np.float32([1, 2]), 1, post=("add", 1)).tolist() == [1, 2, 3, 1]
        problem = "pad x=f32:1x6x4x4:nc4hw4 pad_width=2 post=exp"
        assert str(dp.describe(problem).problem) == problem and dp.describe(problem).choice.seconds < 1
        assert all(dp.testing.check(impl, ["pad"], drawn=False) == 2 for impl in ("reference", "numba", "opencl"))
        assert any(problem.startswith("pad ") for problem in itertools.islice(workloads.drawn(0), 500))
    """
    python(code, PYTHONPATH=str(copy))
