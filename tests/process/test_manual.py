"""The examples, and the code and tables of the manual."""

import re
import sys
import tomllib

import numpy as np
import pytest
from conftest import ROOT

import dispatch as dp
from docs import op_table
from examples import preprocess, resnet18, smollm2

PAGES = [
    path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))) if "```python" in path.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_the_code_of_a_page_runs(page, python, device):
    python("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)))


def test_the_table_of_ops_is_the_registrys():
    assert op_table.table() in (ROOT / "docs" / "ops.md").read_text(), "run python -m docs.op_table"


def test_every_package_that_is_imported_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = {
        re.split("[>=]", line)[0]
        for line in (*project["dependencies"], *(project["optional-dependencies"][n][0] for n in ("plot", "pytest")))
    }
    source = "\n".join(
        p.read_text() for name in ("dispatch", "impls", "heuristics") for p in (ROOT / name).rglob("*.py")
    )
    lines = re.findall(
        r"^ *(?:import (\w+)[\w.]*(?: as \w+)?(?: +#.*)?$|from (\w+)[\w.]* import )", source, re.MULTILINE
    )
    assert {"".join(names) for names in lines} - sys.stdlib_module_names - {"dispatch"} == declared


def test_preprocessing(family):
    images = np.random.default_rng(0).integers(0, 256, (2, 20, 9, 3), np.uint8)
    x = preprocess.model_input(images)
    assert (x.dtype, x.flags.c_contiguous) == (np.float16, True)
    np.testing.assert_allclose(x, (np.moveaxis(images, -1, 1) - preprocess.MEAN) * preprocess.SCALE, rtol=1e-3)


SMALL_LLAMA = {
    **{"hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 2, "num_hidden_layers": 2},
    **{"rms_norm_eps": 1e-5, "rope_theta": 10_000.0, "max_position_embeddings": 30, "eos_token_id": -1},
}


def small_llama(device):
    random = np.random.default_rng(0)
    rows = {"self_attn.q": 96, "self_attn.k": 32, "self_attn.v": 32, "self_attn.o": 96, "mlp.gate": 96, "mlp.up": 96}
    shapes = {"model.embed_tokens": (50, 96), "model.norm": (96,)}
    for n in range(2):
        shapes |= {f"model.layers.{n}.{name}_proj": (count, 96) for name, count in (rows | {"mlp.down": 96}).items()}
        shapes |= {f"model.layers.{n}.{name}_layernorm": (96,) for name in ("input", "post_attention")}
    weights = {f"{name}.weight": random.standard_normal(shape) / 3 for name, shape in shapes.items()}
    return smollm2.Llama(SMALL_LLAMA, weights, device)


def test_decoding_is_the_same_plan_for_every_token():
    with dp.force("reference"):
        network = small_llama("cpu")
        answer = [*network.generate([3, 1, 4, 1, 5], 9)]
        assert "with 2 plans" in repr(network.next_token) and len(set(answer)) > 4
        # The cache holds what a longer prompt would have put there.
        assert next(small_llama("cpu").generate([3, 1, 4, 1, 5, *answer[:-1]], 1)) == answer[-1]


def test_decoding_reads_only_the_tokens_from_a_device(device, monkeypatch):
    with dp.force("reference"):
        expected = [*small_llama("cpu").generate([3], 6)]
    reads, read = [], device.read
    monkeypatch.setattr(device, "read", lambda tensor, *args: reads.append(tensor.desc.size) or read(tensor, *args))
    with dp.force("opencl:direct"):
        assert [*small_llama(device.name).generate([3], 6)] == expected
    assert reads == [1] * 6


def narrow_weights():
    """ResNet-18's layers, with an eighth of its channels."""
    random, shapes = np.random.default_rng(0), {"conv1": (8, 3, 7, 7)}
    for stage, wide in enumerate((8, 16, 32, 64), 1):
        narrow = max(wide // 2, 8)
        shapes |= {
            f"layer{stage}.{block}.conv{n}": (wide, wide if block or n == 2 else narrow, 3, 3)
            for block in (0, 1)
            for n in (1, 2)
        }
        shapes |= {f"layer{stage}.0.downsample.0": (wide, narrow, 1, 1)} if stage > 1 else {}
    weights = {"fc.weight": random.standard_normal((10, 64)) / 8, "fc.bias": random.standard_normal(10)}
    for name, shape in shapes.items():
        weights[f"{name}.weight"] = random.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
        norm = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
        weights |= {
            f"{norm}.{part}": random.uniform(0.5, 1, shape[0])
            for part in ("running_mean", "running_var", "weight", "bias")
        }
    return {name: values.astype(np.float32) for name, values in weights.items()}


def test_the_network_agrees_with_the_reference():
    x = resnet18.normalised(np.random.default_rng(0).integers(0, 256, (1, 64, 64, 3), np.uint8))
    network = resnet18.resnet18(narrow_weights(), "cpu")
    with dp.force("reference"):
        expected = network.__wrapped__(x)
    np.testing.assert_allclose(network(x), expected, atol=1e-4)
    assert len(network.describe(x).steps) == 23


@pytest.mark.parametrize(
    ("name", "output"), [("own_kernel", "(500, 4000) mine:early-exit"), ("dask_cluster", "30 calls from 2 workers")]
)
def test_an_example_runs(python, name, output):
    if "dask" in name:
        pytest.importorskip("distributed")
    source = (ROOT / "examples" / f"{name}.py").read_text()
    assert output in python(source, DISPATCH_EXCLUDE="opencl").stdout
