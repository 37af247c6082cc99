"""An `lru_cache` is left as eager leaves it, and a layer is never told from a trace's copy."""

import pytest

from tests.core.programs import script

# Each defines `ramp`, whose stale entries eager goes on using after the edit.
KEPT = {
    "a method": """
        class Net(Net):
            @functools.lru_cache
            def ramp(self, size): return self.dense.bias * size * gain
        def state(net): return net.ramp(3), Net.ramp.cache_info().currsize
        def forward(self, x): return self.dense(x) + self.ramp(len(x))
    """,
    "a property": """
        class Net(Net):
            ramp = property(functools.cache(lambda self: self.dense.bias * gain))
        def state(net): return net.ramp
        def forward(self, x): return self.dense(x) + self.ramp
    """,
    "a function of a layer": """
        ramp = functools.cache(lambda layer: layer.bias * gain)
        def state(net): return ramp(net.dense), ramp.cache_info().currsize
        def forward(self, x): return self.dense(x) + ramp(self.dense)
    """,
    "a decorated function": """
        @functools.cache
        @torch.no_grad()
        def ramp(size): return torch.arange(4.0) * gain
        def state(net): return ramp(3)
        def forward(self, x): return self.dense(x) + ramp(len(x))
    """,
    "two closures of one function": """
        first, second = (functools.cache(lambda n=n: torch.arange(4.0) * n) for n in (1, 2))
        def state(net): return first(), second()
        def forward(self, x): return self.dense(x) + first() + second()
    """,
    "a cache with no room": """
        ramp = functools.lru_cache(0)(lambda: torch.arange(4.0) * gain)
        def forward(self, x): return self.dense(x) + ramp()
    """,
}
MISSED = {
    "a cache that is too small": """
        ramp = functools.lru_cache(1)(lambda n: gain * n)
        def forward(self, x): return x * ramp(1) * ramp(2)
    """,
    "a cache that each call clears": """
        ramp = functools.cache(lambda: gain)
        def forward(self, x): return ramp.cache_clear() or x * ramp()
    """,
    "a function that raises": """
        ramp = functools.cache(lambda: 1 / (gain - 1))
        def forward(self, x):
            try: return x * ramp()
            except ZeroDivisionError: return x + 1
    """,
    "an operator": """
        ramp = functools.cache(torch.ones)
        def state(net): return ramp(4)
        def forward(self, x): return x + ramp(4)
    """,
    "a tensor as the key": """
        ramp = functools.cache(lambda x: x + 1)
        def state(net): return ramp.cache_info().currsize
        def forward(self, x): return x + ramp(x)
    """,
    "a method that counts": """
        class Net(Net):
            computed = 0
            @functools.cache
            def ramp(self):
                self.computed += 1
                return torch.arange(4.0)
        def state(net): return net.computed
        def forward(self, x): return x + self.ramp()
    """,
}
EDIT = """
        def edit(net, before=edit): before(net), net.dense.bias.add_(1)
"""


@pytest.mark.parametrize("name", KEPT | MISSED)
def test_caches(name):
    assert (script((KEPT | MISSED)[name] + EDIT).refusals == 0) == (name in KEPT)


@pytest.mark.parametrize("backend", ["eager", "tvm"])
def test_state_that_is_kept_by_layer(backend):
    source = """
        gains = weakref.WeakKeyDictionary()
        def edit(net): gains[net.dense] = 3.0; net.dense.bias.add_(1)
        def forward(self, x): return self.dense(x) * gains.get(self.dense, 1.0)
    """
    assert script(source, backend, precision="fp32").refusals == 0


def test_a_layer_that_is_picked_out_for_an_effect():
    record = script("""
        def make():
            net = Net()
            net.tapped = [net.dense]
            return net
        def forward(self, x):
            if self.dense in self.tapped: log.append(1)
            return self.dense(x)
    """)
    assert record.refusals == 6


def test_no_copy_of_a_layer_is_finalised():
    record = script("""
        import gc
        ended = []
        class Net(Net):
            def __del__(self): ended.append(1)
        def state(net): return gc.collect() * 0, len(ended)
        def forward(self, x): return self.dense(x)
    """)
    assert record.refusals == 0
