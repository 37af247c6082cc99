import copy

import torch

from benchmarks.measure import relative_error
from benchmarks.peers.bf16 import EmulatedBf16, in_bf16


def test_emulation_agrees_with_real_bf16_far_better_than_fp32_does():
    # Small linear layers are bearable in real bf16 on any processor.
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.SiLU(), torch.nn.Linear(32, 32))
    rounded, x = copy.deepcopy(model).bfloat16(), torch.randn(16, 32)
    with torch.no_grad():
        real = rounded(x.bfloat16())
        with EmulatedBf16():
            emulated = rounded(x.bfloat16())
        assert relative_error(emulated, real) < relative_error(model(x), real) / 10
        assert torch.equal(in_bf16(model)(x), emulated.float())
    assert model[0].weight.dtype == torch.float32
