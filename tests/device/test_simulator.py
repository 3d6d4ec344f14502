"""The OpenCL kernels under Oclgrind, with race detection, as a small device: groups of 64, 16 KiB, no float64."""

import pytest
from conftest import without_opencl

import dispatch as dp
from dispatch.tensor import devices

PROBLEMS = [
    "add a=f16:3x5x8@device b=f32:5x1@device post=gelu",
    "floor_divide a=i32:77:unaligned@device b=int",
    "reorder x=f32:2x8x4x4@device layout=nhwc dtype=bf16",
    "reorder x=u8:1x7x3x5:nhwc@device layout=nc4hw4",
    "max x=f32:9",
    "take x=f32:9x4@device indices=i32:5@device",
    "softmax x=f32:3x40@device",
    "log_softmax x=f16:2x2501@device",
    "prod x=f32:70x12@device axis=0",
    "argmax x=f32:300x5@device axis=0",
    "rms_norm x=f32:5x24@device residual=f32:5x24@device residual_out=f32:5x24@device",
    "group_norm x=f16:2x6x5x5:nc4hw4@device groups=2 add=f32:2x6@device post=silu",
    "batch_norm x=f32:2x8x9x9:nhwc@device weight=f32:8@device",
    "matmul a=f32:33x300@device b=f32:300x12@device bias=f32:12@device",
    "conv2d x=f32:1x4x5x5:nhwc@device weight=f32:8x4x3x3@device padding=1",
    "conv2d x=f16:2x3x5x4@device weight=f16:5x3x2x3@device padding=1 stride=2",
    "max_pool2d x=f32:1x3x5x5@device kernel_size=3 stride=2 padding=1",
]
LAYERS = [
    "pad x=f32:3x5@device pad_width=1+2,7+0 mode=reflect",
    "pad x=f16:3x8@device pad_width=1+1,0+0",
    "interpolate x=f32:1x4x3x5:nhwc@device size=4,2 mode=bicubic",
    "interpolate x=f32:9x3x40@device size=160 mode=linear",
    "rope x=f32:3x5x8@device cos=f32:5x4@device sin=f32:5x4@device",
    "cumsum x=f32:2x2501@device axis=1",
    "cumsum x=i32:70x12@device axis=0",
    "topk x=f32:2x2500@device k=9",
    "topk x=f16:5x21@device k=21",
    "put_along_axis x=f32:3x5@device indices=i32:3x40@device values=f32:3x40@device axis=1",
    "index_copy x=f32:2x5x8@device indices=i32:3@device values=f32:2x3x8@device axis=1",
    "conv_transpose1d x=f32:1x4x5@device weight=f32:4x9x4@device stride=3 padding=1",
    "adaptive_avg_pool2d x=f32:1x2x5x7@device output_size=3",
    "attention q=f32:2x3x6@device k=f32:1x130x6@device v=f32:1x130x5@device length=i32:0d@device causal=true",
]

CODE = """
    import sys
    from msgspec.structs import replace
    from dispatch.tensor import devices
    from dispatch.eager import text
    from dispatch.impls.opencl.codegen import source
    from dispatch.testing import filling, comparing, with_special_values
    device = devices.find()
    assert (device.facts.max_group, device.facts.local_bytes) == (64, 16384)
    device.facts, generate = replace(device.facts, fp64=False), source.kernel_source
    def without_float64(*args):
        text = generate(*args)
        assert "double" not in text and "define FP64" not in text
        return text
    source.kernel_source = without_float64
    for call in map(text.parse, sys.argv[1:]):
        impls = [c.impl for c in call.describe().candidates if c.reason is None and c.impl.startswith("opencl")]
        for fill in (filling.filled, with_special_values):
            assert impls and not comparing.compare(call, impls, fill), call
    # In place, with a first pivot so poor that the pass is repeated.
    x = dp.to_device(np.float32([[1e4] * 4 + [0, 1] * 200] * 2))
    assert abs(np.asarray(dp.layer_norm(x, out=x, impl="opencl:direct")).mean()) < 1e-6
    assert "has no float64" in str(dp.describe("exp x=f64:9@device"))
    assert dp.describe("matmul a=f32:9000x9000 b=f32:9000x9000").impl.startswith("numba")
"""


@pytest.fixture
def simulated(python):
    """Runs a script, in which the simulator has to find nothing."""
    try:
        devices.find("simulator")
    except dp.Unimplemented as error:
        without_opencl(str(error))

    def run(code, *args, **settings):
        settings |= {"OCLGRIND_DATA_RACES": 1, "OCLGRIND_UNIFORM_WRITES": 1, "DISPATCH_DEVICE": "simulator"}
        assert python(code, *args, **settings).stderr == ""

    return run


@pytest.mark.parametrize(
    "problems",
    [PROBLEMS[:9], *[pytest.param(own, marks=pytest.mark.slow) for own in (PROBLEMS[9:], LAYERS)]],
    ids=["maps and folds", "norms and products", "layers"],
)
def test_no_race_and_no_stray_access(simulated, problems):
    simulated(CODE, *problems, OCLGRIND_MAX_WGSIZE=64, OCLGRIND_LOCAL_MEM_SIZE=16384)


def test_the_same_for_one_query_in_a_large_group_and_for_compiled_functions(simulated):
    simulated(
        """
        import functions
        from dispatch.eager import text
        from dispatch.testing import comparing, with_special_values
        call = text.parse("attention q=f32:2x70 k=f32:270x70 v=f32:270x66 mask=bool:270 length=int causal=true")
        assert not comparing.compare(call, ["opencl:wide"], with_special_values)
        functions.check(functions.Function(1, 8), device="simulator")
        weight = dp.constant(np.ones((5, 100), np.float32))
        function = dp.compile(lambda x: dp.linear(dp.rms_norm(x), weight), device="simulator")
        assert np.allclose(function(np.ones((1, 100), np.float32)), 100)
        function = dp.compile(lambda x, at: dp.take(dp.take(x, at)[::-1], at), device="simulator")
        assert (function(np.arange(300, dtype=np.int32), np.arange(300)) == np.arange(300)[::-1]).all()
        """,
        OCLGRIND_MAX_WGSIZE=512,
    )
