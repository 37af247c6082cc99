"""Code that could tell a trace from a real call, or a fake tensor from a real one."""

import pytest

from tests.core.programs import script


@pytest.mark.parametrize(
    ("question", "is_compiled"),
    [
        ("not torch.compiler.is_compiling()", True),
        ("not torch.compiler.is_exporting()", True),
        ("not torch.fx._symbolic_trace.is_fx_tracing()", True),
        ("not is_torchdynamo_compiling()", True),
        ("isinstance(x, torch.Tensor)", True),
        ("type(x) is torch.Tensor", False),
        ("x.__class__ == torch.Tensor", False),
        ("type(self.dense.bias) is nn.Parameter", False),
        ("not isinstance(x, torch._subclasses.FakeTensor)", False),
        ("self.dense.bias.requires_grad", True),
        ("self.dense.weight.t().requires_grad", True),
        ("torch.backends.mkldnn.enabled", True),
    ],
)
def test_a_branch_that_matters_only_on_a_later_input(question, is_compiled):
    record = script(f"""
        from transformers.utils import is_torchdynamo_compiling
        def forward(self, x): return self.dense(x.clamp(max=1) if {question} else x)
    """)
    assert (record.refusals == 0) == is_compiled


COMPILED = {
    "an input begins to require gradients": """
        def call(net, later): return net(torch.ones(4, requires_grad=later))
        def forward(self, x): return x * (2 if x.requires_grad else 1)
    """,
    "a weight is frozen": """
        def edit(net): net.requires_grad_(False)
        def forward(self, x): return x * (2 if self.dense.bias.requires_grad else 1)
    """,
    "a frozen weight is frozen again": """
        def make(): return Net().requires_grad_(False)
        def forward(self, x): return x + self.dense.bias.requires_grad_(False)
    """,
    "checkpointing": """
        from torch.utils.checkpoint import checkpoint
        def forward(self, x):
            y = checkpoint(self.dense, x, use_reentrant=False)
            return checkpoint(lambda y: y * gain, y, use_reentrant=True)
    """,
    "an array that is only read": """
        array = np.ones(4, np.float32)
        def edit(net): array[0] = 5
        def forward(self, x): return (x + 1).mul_(torch.from_numpy(array)[None])
    """,
}
EAGER = {
    "a gradient is read": """
        def edit(net): net.dense.bias.grad = torch.ones(4)
        def forward(self, x): return x + (0 if self.dense.bias.grad is None else 1)
    """,
    "a gradient is cleared": """
        def edit(net): net.dense.bias.grad = torch.ones(4)
        def state(net): return net.dense.bias.grad
        def forward(self, x):
            self.dense.bias.grad = None
            return x + 1
    """,
    "a weight is frozen by the call": """
        def edit(net): net.requires_grad_(True)
        def state(net): return net.dense.bias.requires_grad
        def forward(self, x): return x + self.dense.bias.requires_grad_(False)
    """,
    "gradients are turned on": """
        def call(net, later): return net(torch.ones(4)).requires_grad
        @torch.enable_grad()
        def forward(self, x): return self.dense(x)
    """,
    "a result requires gradients": """
        def call(net, later): return net(torch.ones(4)).requires_grad
        def forward(self, x): return self.dense(x).requires_grad_()
    """,
    "a result is a parameter": """
        def call(net, later): return type(net(torch.ones(4))) is nn.Parameter
        def forward(self, x): return nn.Parameter(x + 1, requires_grad=False)
    """,
    "a result has an attribute": """
        def call(net, later): return net(torch.ones(4)).step
        def forward(self, x):
            y = x + 1
            y.step = 4
            return y
    """,
    "a weight counts its uses": """
        def state(net): return net.dense.bias._uses
        def forward(self, x):
            self.dense.bias._uses = getattr(self.dense.bias, "_uses", 0) + 1
            return x + 1
    """,
    "whether an input is a view": """
        def call(net, later): return net(torch.ones(2, 4)[0] if later else torch.ones(4))
        def forward(self, x): return x * (2 if x._base is None else 1)
    """,
    "an array is written through a tensor": """
        array = np.zeros(4, np.float32)
        def state(net): return array
        def forward(self, x):
            torch.from_numpy(array)[1:] += 1
            return x + 1
    """,
    "an array is returned as a tensor": """
        array = np.zeros(4, np.float32)
        def call(net, later): return net(torch.ones(4))[1].add_(1).clone()
        def forward(self, x): return x + 1, torch.from_numpy(array)
    """,
    "random numbers that are not used": """
        def forward(self, x): return torch.empty(3).normal_().ndim * x
    """,
    "an operator that is called for its error": """
        def call(net, later): return net(torch.eye(4) * (-1 if later else 1))
        def forward(self, x):
            try: torch.linalg.cholesky(x)
            except RuntimeError: return x * 2
            return x + 1
    """,
    "cached parametrisations": """
        def make(): return nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
        def call(net, later):
            with nn.utils.parametrize.cached():
                return net(torch.ones(4)), list(nn.utils.parametrize._cache.values())
    """,
    "the meta device": """
        def call(net, later):
            x = torch.ones(4)
            with torch.device("meta" if later else "cpu"):
                return net(x)[1].is_meta
        def forward(self, x): return x + 1, torch.ones(2)
    """,
}


@pytest.mark.parametrize("name", COMPILED | EAGER)
def test_what_a_fake_tensor_lacks(name):
    assert (script((COMPILED | EAGER)[name]).refusals == 0) == (name in COMPILED)
