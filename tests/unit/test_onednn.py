"""Reading the logs of oneDNN."""

import pytest
from conftest import ROOT

import dispatch as dp
from dispatch.heuristics.tuning import onednn

DATA = ROOT / "tests" / "data"


def test_the_problems_of_a_log_that_pytorch_wrote():
    problems, passed = onednn.read(DATA / "pytorch_onednn.log")
    assert "gelu x=f32:2x16x20x20" in problems
    assert "matmul a=f32:8x64 b=f32:64x32:const bias=f32:32 post=gelu" in problems
    assert (
        "conv2d x=f32:2x16x20x20:nhwc weight=f32:16x1x3x3:const stride=1,1 padding=2,2 dilation=2,2 groups=16"
        in problems
    )
    assert {problem.split()[0] for problem in problems} >= {
        "astype",
        "add",
        "max_pool2d",
        "softmax",
        "batch_norm",
        "prelu",
    }
    assert {
        "a backward pass",
        "a convolution that is not two-dimensional",
        "layout 'ABcd8b8a' has no counterpart",
    } <= set(passed)
    assert not [reason for reason in passed if "cannot be read" in reason]


def _memory(**tensors):
    return " ".join(f"{name}:{dtype}::blocked:{tag}::f0" for name, (dtype, tag) in tensors.items())


def _matmul(**tensors):
    return f"matmul,x,undef,{_memory(**tensors)},,,4x8:8x2"


F32, BF16, S8, S32 = (("f32", "abcd"), ("bf16", "ab"), ("s8", "ab"), ("s32", "ab"))
POOL, CONV = f"pooling,x,forward,{_memory(src=F32, dst=F32)},,alg:pooling_", _memory(src=F32, wei=F32, dst=F32)
SPILLS, PADS = (f"mb1ic4_ih10oh5kh3sh2dh0ph{pad}_iw10ow5kw3sw2dw0pw{pad}" for pad in (0, 1))
WINDOW = "x=f32:1x4x10x10 kernel_size=3,3 stride=2,2 padding={0},{0}"
ELTWISE = "eltwise,x,forward,data:f32::blocked:ab:{}:f0,,alg:eltwise_{},4x8"
ONEDNN_LINES = {
    f"{POOL}max,{SPILLS}": f"max_pool2d {WINDOW.format('0+1')}",
    f"{POOL}avg_exclude_padding,{SPILLS}": f"avg_pool2d {WINDOW.format('0+1')} count_include_pad=false",
    f"{POOL}avg_include_padding,{SPILLS}": f"avg_pool2d {WINDOW.format('0+1')}",
    f"{POOL}avg_exclude_padding,{PADS}": f"avg_pool2d {WINDOW.format(1)} count_include_pad=false",
    f"convolution,x,forward,{CONV},,alg:convolution_direct,mb1_ic4oc4_ih8oh4kh3sh2dh0ph0_iw8ow4kw3sw2dw0pw0": (
        "conv2d x=f32:1x4x8x8 weight=f32:4x4x3x3:const stride=2,2 padding=0+1,0+1 dilation=1,1 groups=1"
    ),
    _matmul(src=BF16, wei=BF16, dst=("f32", "ab")): "matmul a=bf16:4x8 b=bf16:8x2 dtype=f32",
    _matmul(src=S8, wei=S8, dst=S32): "matmul a=i8:4x8 b=i8:8x2 dtype=i32",
    _matmul(src=S8, wei=S8, dst=S8): "rounding or saturating to s8 has no counterpart",
    _matmul(src=BF16, wei=("bf16", "BA16a64b"), bia=BF16, dst=("bf16", "ba")).replace(" dst", "_mask3 dst"): (
        "matmul a=bf16:4x8 b=bf16:8x2:const bias=bf16:4x2 out=bf16:4x2:s1,4"
    ),
    f"reorder,x,undef,{_memory(src=BF16, dst=S8)},,,4x8": "rounding or saturating to s8 has no counterpart",
    f"reorder,x,undef,{_memory(src=S8, dst=S32)},,,4x8": "astype x=i8:4x8 dtype=i32 out=i32:4x8",
    ELTWISE.format("16x1", "relu alpha:0 beta:0"): "relu x=f32:4x8:s16,1",
    ELTWISE.format("", "swish alpha:1.702 beta:0"): "swish with other parameters than the usual has no counterpart",
}


@pytest.mark.parametrize("line", ONEDNN_LINES, ids=[f"{n} {line[:12]}" for n, line in enumerate(ONEDNN_LINES)])
def test_a_line_of_onednn_is_the_same_problem_or_is_passed_over(tmp_path, line):
    (tmp_path / "log").write_text(f"onednn_verbose,v1,primitive,exec,cpu,{line},0.1\n")
    problems, passed = onednn.read(tmp_path / "log")
    assert [*problems, *passed] == [ONEDNN_LINES[line]]


@pytest.mark.parametrize("start", ["dnnl_verbose,exec,cpu", "mkldnn_verbose,exec", "onednn_verbose,exec,cpu"])
def test_the_log_of_an_old_onednn_is_named(tmp_path, start):
    (tmp_path / "log").write_text(f"loading\n{start},reorder,jit:uni,undef,in:f32_nchw out:f32_nChw8c,,2x16x7x7,0.1\n")
    with pytest.raises(dp.FormatError, match=r"line 2: written by a oneDNN older than 3\.6"):
        dp.replay(tmp_path / "log", tmp_path / "out")
