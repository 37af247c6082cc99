"""The guard's two passes, on changes that a shortcut would miss."""

from collections import OrderedDict

import pytest
import torch
from torch import nn

from accel.guard import watch as watching
from accel.guard.current import Guard


@pytest.fixture(params=["stamps", "no stamps"])
def watched(request, monkeypatch):
    if request.param == "no stamps":
        monkeypatch.setattr(watching, "_stamps_work", lambda: False)

    def start(container):
        watch = watching.Watch()
        watch.container(container)
        watch.start()
        assert not watch.changed()
        return watch

    return start


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (dict, lambda each: each.update({"a": 1})),
        (list, lambda each: each.append(None)),
        (lambda: {"a": 1}, lambda each: each.update(a=1.0)),
        (lambda: {"a": 1}, lambda each: each.update(b=each.pop("a"))),
        (lambda: {"a": 1, "b": 1}, lambda each: each.update(a=each.pop("a"))),
        (lambda: {"a": 1}, dict.clear),
        (lambda: OrderedDict(a=1, b=1), lambda each: each.move_to_end("a")),
        (lambda: [1, 2], list.pop),
    ],
)
def test_a_change_is_seen_until_it_is_rolled_back(watched, make, change):
    watch = watched(container := make())
    change(container)
    assert watch.changed() and watch.changed()
    (change,) = watch.changes().values()
    change.undo()
    assert repr(container) == repr(make()) and not watch.changed()


def test_an_attribute_that_specialised_bytecode_sets(watched):
    class Settings:
        pass

    def set_gain(value):
        settings.gain = value

    settings = Settings()
    for gain in range(100):
        set_gain(gain)
        watch = watched(vars(settings))
        set_gain(gain)
        assert not watch.changed()
        set_gain(-1)
        assert watch.changed()


@pytest.mark.parametrize(
    "view",
    [
        lambda whole: whole[4:8].view(2, 2),
        lambda whole: whole[:4].view(2, 2).t(),
        lambda whole: whole[:2].view(1, 2),
        lambda whole: whole[:4].view(2, 2).view(torch.bfloat16),
    ],
    ids=["offset", "strides", "shape", "dtype"],
)
def test_another_view_of_the_same_memory_is_another_weight(view):
    whole, layer = torch.arange(8, dtype=torch.float16), nn.Linear(2, 2, bias=False)
    layer.weight.data = whole[:4].view(2, 2)
    guard = Guard(layer)
    state = guard.state(guard.snapshot())
    assert guard.state(guard.snapshot()) is state
    layer.weight.data = view(whole)
    assert guard.state(guard.snapshot()).versions != state.versions


def test_weights_that_stay_as_they_are_are_not_read_again(monkeypatch):
    guard = Guard(nn.Linear(2, 2))
    state = guard.state(guard.snapshot())
    monkeypatch.delattr("accel.guard.versions.version")
    assert guard.state(guard.snapshot()) is state
