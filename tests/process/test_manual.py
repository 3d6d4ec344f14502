"""The examples, and the code and tables of the manual."""

import re
import sys
import tomllib

import numpy as np
import pytest
from conftest import ROOT

import dispatch as dp
from docs import op_table
from examples import preprocess, resnet18, transformer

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
        re.split("[>=]", line)[0] for line in (*project["dependencies"], *project["optional-dependencies"]["plot"])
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


def test_a_decode_loop_stays_on_the_device(device, monkeypatch):
    expected, reads, read = transformer.decode("cpu"), [], device.read
    monkeypatch.setattr(device, "read", lambda *args: reads.append(read(*args)))
    with dp.force("opencl"):
        np.testing.assert_allclose(transformer.decode(None), expected, atol=3e-3)
    assert len(reads) == 1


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
    x, layers = resnet18.normalised(np.random.default_rng(0).integers(0, 256, (1, 64, 64, 3), np.uint8)), {}
    with dp.force("reference"):
        network = resnet18.ResNet18(narrow_weights())
        expected = network(x)
    np.testing.assert_allclose(
        network(x, show=lambda name, descriptor: layers.update({name: descriptor.impl})), expected, atol=1e-4
    )
    assert len(layers) == 23


@pytest.mark.parametrize(
    ("name", "output"), [("own_kernel", "(500, 4000) mine:early-exit"), ("dask_cluster", "30 calls from 2 workers")]
)
def test_an_example_runs(python, name, output):
    if "dask" in name:
        pytest.importorskip("distributed")
    source = (ROOT / "examples" / f"{name}.py").read_text()
    assert output in python(source, DISPATCH_EXCLUDE="opencl").stdout
