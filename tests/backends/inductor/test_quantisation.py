import pytest
import torch
from torch import nn

import accel
from tests.backends.shared.harness import Compiled, Net, noise


def wide():
    return Net(lambda net, x: net.layer(x), lambda: {"layer": nn.Linear(512, 512)})


@pytest.mark.parametrize(
    ("scheme", "pays", "does_not", "low", "high"),
    [
        ("int8-dynamic", 32, 2, 1e-3, 2e-2),
        ("int8-weight-only", 2, 32, 1e-3, 1e-2),
        ("int4-weight-only", 2, 32, 2e-2, 1e-1),
    ],
)
def test_layers_are_quantised_where_it_pays(scheme, pays, does_not, low, high):
    compiled = Compiled("inductor", wide(), options={"quantization": scheme, "dtype": "fp32"})
    assert low < compiled.error(noise(1, pays, 512)) < high
    assert compiled.error(noise(1, does_not, 512)) < 1e-5
    torch.testing.assert_close(
        compiled.fast.state_dict(), compiled.plain.state_dict(), atol=0, rtol=0
    )
    for model in (compiled.plain, compiled.fast):
        model.layer.weight.data.neg_()
    assert low < compiled.error(noise(1, pays, 512)) < high


def test_precision_int8_chooses_the_scheme():
    compiled = Compiled("inductor", wide(), precision="int8", options={"dtype": "fp32"})
    for rows in (2, 32):
        assert 1e-3 < compiled.error(noise(1, rows, 512)) < 2e-2
    assert compiled.record.precision == "int8"


def test_a_scheme_that_ruins_the_result_is_refused_aloud():
    model = wide().requires_grad_(False)
    model.layer.weight[:, ::32] = 1e3  # Each group's other weights round to one value.
    x = noise(1, 2, 512)
    x[..., ::32] = 0
    accel.compile(model, "inductor", options={"quantization": "int4-weight-only"})
    with pytest.warns(accel.FallbackWarning, match="over the limit of 5.0e-01"):
        assert torch.equal(model(x), model.layer(x))


def test_fp32_rules_quantisation_out():
    with pytest.raises(accel.AccelError, match="rules out the option quantization"):
        accel.compile(
            wide(), "inductor", precision="fp32", options={"quantization": "int8-dynamic"}
        )


def test_a_few_rows_read_sixteen_bit_weights_as_they_are():
    compiled, x = Compiled("inductor", wide().bfloat16(), options={"dtype": "fp32"}), noise(2, 512)
    assert compiled.error(x.bfloat16()) < 4e-3
    assert compiled.count("linear") == 0 < compiled.count(r"piece_\w+")
