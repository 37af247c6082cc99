"""`library_share` counts every product that is left to PyTorch."""

import pytest
import torch
from torch import nn

import accel
from accel import kv_cache
from tests import models
from tests.backends.tvm.harness import NO_TEMPLATES

TOKENS, EXPERTS, CHOSEN = 10, 4, 2


def share(model, *inputs, **named):
    with torch.no_grad():
        accel.compile(model, "tvm", strict=True, precision="fp32")(*inputs, **named)
    return accel.report(model)["model"].library_share


@pytest.mark.parametrize("experts", ["grouped_mm", "batched_mm"])
def test_a_mixture_of_experts(harness, experts):
    sizes = dict(num_local_experts=EXPERTS, num_experts_per_tok=CHOSEN, num_hidden_layers=1)
    model = models.language_model("mixtral", **sizes, experts_implementation=experts)
    assert share(model, torch.arange(TOKENS)[None], use_cache=False) == 0


def test_a_recurrent_layer_and_a_product_of_one_tensor(harness):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.dense = nn.Linear(32, 32)
            self.gates = nn.ParameterList([torch.randn(48, 32), torch.randn(48, 16)])

        def forward(self, x):
            settings = False, 1, 0.0, False, False, False
            states, _ = torch.gru(self.dense(x), x.new_zeros(1, 2, 16), [*self.gates], *settings)
            return torch.einsum("tbi,tci->tbc", states, states)

    ours, theirs = 32 * 32, 3 * 16 * (32 + 16) + 2 * 16
    assert share(Net().eval(), torch.randn(5, 2, 32)) == pytest.approx(theirs / (ours + theirs))


@pytest.mark.parametrize("decoding", [False, True])
def test_attention_over_a_cache_without_templates(any_harness, decoding):
    model = models.Applying(lambda x: kv_cache.attend(x, x, x, 0, 1.0, decoding))
    built = any_harness.build(model, torch.randn(4, 2, 16), target=NO_TEMPLATES)
    assert built.program.library_share == 1
