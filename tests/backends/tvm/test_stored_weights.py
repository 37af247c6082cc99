"""Packed weights in the work folder."""

import ctypes
import errno
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from accel_backends.tvm.cpu.runtime import packing, places
from peft import LoraConfig, inject_adapter_in_model

import accel
from accel.guard import lora
from accel.store import WEIGHTS, Store, packed
from accel.store.manifest import MAPPED
from tests.contract import small

pytestmark = pytest.mark.usefixtures("harness")
PROGRAM = """
import os, signal, sys, torch, accel
from accel.store import packed
from tests.contract import small

def die(event, arguments):
    if event == "os.chmod" and sys.argv[2] == "die" and str(arguments[0]).endswith(packed.MAPPED):
        os.kill(os.getpid(), signal.SIGKILL)

packed.LEAST_BYTES, accel.support.files.IN_MEMORY = 1, ()
sys.addaudithook(die)
model = accel.compile(small.make(), "tvm", precision="fp32", work_dir=sys.argv[1], strict=True)
torch.testing.assert_close(small.run(model), small.run(small.make()), atol=1e-5, rtol=0)
print(*{line.split()[4] for line in open("/proc/self/maps") if packed.MAPPED in line})
"""


@pytest.fixture
def store(tmp_path, tmp_path_factory, monkeypatch):
    """It starts with the builds and checks that earlier tests have made, and with no weights."""
    monkeypatch.setattr(packed, "LEAST_BYTES", 1)
    monkeypatch.setattr(packed, "_used", set())
    monkeypatch.setattr("accel.support.files.IN_MEMORY", ())
    if not (filled := tmp_path_factory.getbasetemp() / "with-builds").exists():
        agrees(compiled(Store(filled)))
    shutil.copytree(filled, tmp_path / "work", ignore=shutil.ignore_patterns(WEIGHTS))
    return Store(tmp_path / "work")


def compiled(store, model=None):
    model = model or small.make()
    return accel.compile(model, "tvm", precision="fp32", work_dir=store.work_dir, strict=True)


def agrees(model, plain=None):
    expected = small.run(plain or small.make())
    torch.testing.assert_close(small.run(model), expected, atol=1e-5, rtol=0)
    return model


def scaled(factor):
    model = small.make()
    for weight in model.parameters():
        weight.data *= factor
    return model


def files(store):
    return sorted(store.work_dir.rglob(MAPPED))


def forbid_packing(monkeypatch):
    monkeypatch.setattr(packing.Packer, "__call__", lambda *_: pytest.fail("it packed again"))


def overwrite(path, keep_time=False):
    before = path.stat()
    path.chmod(0o600)
    with path.open("r+b") as file:
        file.write(b"\x3e" * before.st_size)
    if keep_time:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def cut(path, size):
    path.chmod(0o600)
    os.truncate(path, size)


def replace(path):
    path.with_name("other").write_bytes(b"\x3e" * path.stat().st_size)
    path.with_name("other").replace(path)


DAMAGE = {
    "overwritten": overwrite,
    "overwritten, with its time kept": lambda path: overwrite(path, keep_time=True),
    "truncated": lambda path: cut(path, 100),
    "emptied": lambda path: cut(path, 0),
    "replaced": replace,
    "removed": os.unlink,
    "its index emptied": lambda path: path.with_name("index.json").write_text("{}"),
    "its manifest emptied": lambda path: path.with_name("manifest.json").write_text(""),
}


def test_a_warm_start_packs_nothing(store, monkeypatch):
    agrees(compiled(store))
    [file] = files(store)
    forbid_packing(monkeypatch)
    model = agrees(compiled(store))
    with open("/proc/self/maps") as maps:
        assert str(file) in maps.read()
    assert accel.report(model)["model"].compiled_calls == 1


def test_another_checkpoint_gets_its_own_values(store):
    agrees(compiled(store))
    agrees(compiled(store, scaled(2)), scaled(2))
    assert len(files(store)) == 2


def test_another_release_gets_its_own_values(store, monkeypatch):
    agrees(compiled(store))
    monkeypatch.setattr("accel.dispatch.packed_weights.source_digest", lambda: "another")
    agrees(compiled(store))
    assert len(files(store)) == 2


def test_weights_that_change_are_not_stored_again_and_return_to_the_file(store, monkeypatch):
    model = agrees(compiled(store))
    for factor in (2, 3):
        model.load_state_dict(scaled(factor).state_dict())
        agrees(model, scaled(factor))
    assert len(files(store)) == 1
    model.load_state_dict(small.make().state_dict())
    forbid_packing(monkeypatch)
    agrees(model)


def test_each_build_follows_weights_that_move(store):
    model = compiled(store)
    for factor, sizes in ((1, (40, 41)), (2, (41, 40)), (1, (40, 41))):
        model.load_state_dict(scaled(factor).state_dict())
        for rows in sizes:
            torch.testing.assert_close(small.run(model, rows), small.run(scaled(factor), rows))


def test_a_product_of_weights_is_stored_with_the_precision_that_made_it(store):
    class Factored(torch.nn.Sequential):
        def forward(self, x):
            return torch.nn.functional.linear(x, self[2].weight @ self[0].weight)

    try:
        for count, precision in enumerate(["medium", "highest"], 1):
            torch.set_float32_matmul_precision(precision)
            small.run(accel.compile(Factored(*small.make()), "tvm", work_dir=store.work_dir))
            assert len(files(store)) == count
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_folded_lora_is_never_stored(store, monkeypatch):
    def adapted():
        torch.manual_seed(0)
        config = LoraConfig(r=2, target_modules=["0"], init_lora_weights=False)
        return inject_adapter_in_model(config, small.make()).eval()

    monkeypatch.setattr(lora, "may_fold_within", lambda module: True)
    agrees(compiled(store, adapted()), adapted())
    [before] = files(store)
    agrees(compiled(store))
    assert len(files(store)) == 2 and before.exists()


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_harms_neither_a_running_model_nor_a_new_one(store, damage, monkeypatch):
    running = agrees(compiled(store))
    DAMAGE[damage](*files(store))
    agrees(running)
    agrees(compiled(store))
    forbid_packing(monkeypatch)
    agrees(compiled(store))
    agrees(running)
    assert len(files(store)) == 1


def test_a_new_build_does_not_read_a_file_that_was_cut_short(store):
    model = agrees(compiled(store))
    cut(*files(store), 0)
    torch.testing.assert_close(small.run(model, 41), small.run(small.make(), 41))


def test_a_call_during_which_the_file_changes_is_redone(store, monkeypatch):
    model, pending = agrees(compiled(store)), files(store)

    def begin_call(self, inputs, real=places.Places.begin_call):
        while pending:
            overwrite(pending.pop())
        return real(self, inputs)

    monkeypatch.setattr(places.Places, "begin_call", begin_call)
    agrees(model)
    assert not pending and accel.report(model)["model"].compiled_calls == 2


def test_pruning_takes_weights_first_and_a_running_model_keeps_its_pages(store, monkeypatch):
    model = agrees(compiled(store))
    total = sum(entry.size for entry in store.entries())
    assert [entry.kind for entry in store.prune(total - 1)] == [WEIGHTS]
    forbid_packing(monkeypatch)
    agrees(model)


def test_an_entry_with_a_damaged_manifest_is_pruned(store):
    agrees(compiled(store))
    DAMAGE["its manifest emptied"](*files(store))
    store.prune(2**40)
    assert not files(store)


def test_a_write_that_the_guard_cannot_see_is_not_stored(store, monkeypatch):
    """It would reach every later process with the clean checkpoint."""
    model = small.make()
    address = model[0].weight.data_ptr()

    def add(*arguments, real=packed.add):
        ctypes.memset(address, 0, 64)
        return real(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(packed, "add", add)
        small.run(compiled(store, model))
    assert not files(store)
    agrees(compiled(store))


def test_the_limit_evicts_other_processes_weights_and_no_build(store, monkeypatch):
    agrees(compiled(store))
    [first], [entry] = files(store), store.entries(WEIGHTS)
    monkeypatch.setenv("ACCEL_WEIGHTS_GIB", f"{1.2 * entry.size / 2**30:.12f}")
    agrees(compiled(store, scaled(2)), scaled(2))
    assert files(store) == [first]
    packed._used.clear()
    model = agrees(compiled(store, scaled(2)), scaled(2))
    assert len(files(store)) == 1 and not first.exists()
    assert accel.report(model)["model"].builds == 0


def test_a_limit_of_zero_stores_none_and_a_bad_one_is_refused(store, monkeypatch):
    monkeypatch.setenv("ACCEL_WEIGHTS_GIB", "0")
    agrees(compiled(store))
    assert not files(store)
    monkeypatch.setenv("ACCEL_WEIGHTS_GIB", "10G")
    with pytest.raises(accel.AccelError, match="ACCEL_WEIGHTS_GIB must be a number"):
        compiled(store)


@pytest.mark.parametrize("moment", ["posix_fallocate", "utime"])
def test_a_full_disk_leaves_the_weights_in_memory(store, monkeypatch, moment):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, moment, full)
    agrees(agrees(compiled(store)))
    assert not store.entries(WEIGHTS)


def test_a_nearly_full_disk_is_left_alone(store, monkeypatch):
    usage = shutil.disk_usage(store.work_dir)._replace(free=50_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    agrees(compiled(store))
    assert not store.entries(WEIGHTS)


def test_ctrl_c_while_storing_and_then_again(store, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = compiled(store)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("accel.dispatch.packed_weights.are_unchanged", interrupt)
        small.run(model)
    agrees(model)
    assert len(files(store)) == 1


def test_a_warm_start_needs_no_import_of_tvm_and_a_later_build_works(store):
    program = """
import sys, torch, accel
from tests.contract import small

hook = sys.excepthook
model = accel.compile(small.make(), "tvm", precision="fp32", work_dir=sys.argv[1], strict=True)
small.run(model)
assert "tvm" not in sys.modules
torch.testing.assert_close(small.run(model, 3), small.run(small.make(), 3))
assert "tvm" in sys.modules and sys.excepthook is hook
"""
    subprocess.run([sys.executable, "-c", program, store.work_dir], check=True)


def test_a_thread_that_outlives_the_main_one_stores_and_maps(store):
    program = """
import sys, threading, accel
from accel.store import packed
from tests.contract import small

def serve():
    threading.main_thread().join()
    small.run(model)
    print(packed.MAPPED in open("/proc/self/maps").read())

packed.LEAST_BYTES, accel.support.files.IN_MEMORY = 1, ()
model = accel.compile(small.make(), "tvm", precision="fp32", work_dir=sys.argv[1], strict=True)
threading.Thread(target=serve).start()
"""
    assert subprocess.check_output([sys.executable, "-c", program, store.work_dir]) == b"True\n"


def test_a_kill_and_then_two_processes_that_share_one_file(store):
    def start(fate):
        command = [sys.executable, "-c", PROGRAM, store.work_dir, fate]
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)

    assert start("die").wait(300) == -signal.SIGKILL
    assert [file.parent.suffix for file in files(store)] == [".partial"]
    inodes = [racer.communicate(timeout=300)[0].strip() for racer in [start("live"), start("live")]]
    [file] = files(store)
    assert inodes == [str(file.stat().st_ino)] * 2
