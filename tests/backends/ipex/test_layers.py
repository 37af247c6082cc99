import pytest
import torch
from torch import nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import accel
from tests.backends.shared.harness import Net, exact, noise

pytestmark = pytest.mark.skipif(not accel.backends()["ipex"].available, reason="`make test-ipex`")


def test_ipexs_own_operators_run_and_the_users_layers_stay_as_they_were():
    def layers():
        return {"conv": nn.Conv2d(4, 8, 3), "linear": nn.Linear(16, 32), "norm": LlamaRMSNorm(32)}

    net = Net(lambda net, x: net.norm(net.linear(net.conv(x).flatten(2))), layers)
    net.norm.weight.data += noise(32)
    compiled = exact("ipex", net, noise(1, 4, 6, 6))
    with torch.profiler.profile() as profile:
        compiled.error(noise(1, 4, 6, 6))
    names = {event.name for event in profile.events()}
    assert {
        f"torch_ipex::{op}" for op in ("convolution_forward", "ipex_linear", "rmsnorm")
    } <= names
    assert repr(compiled.fast) == repr(net)
    torch.testing.assert_close(
        compiled.fast.state_dict(), net.state_dict(), atol=0, rtol=0, check_stride=True
    )


def test_int8_is_refused():
    with pytest.raises(accel.AccelError, match=r'has no int8.*backend="inductor"'):
        accel.compile(nn.Linear(2, 2), "ipex", precision="int8")
