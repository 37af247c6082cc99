from collections import Counter
from dataclasses import dataclass

from accel_backends.tvm.records import Record, Task
from accel_backends.tvm.tuning.allocation import Allocation
from accel_backends.tvm.tuning.history import History

from accel.protocol import Budget


@dataclass(frozen=True)
class Site:
    flops: int = 1000


def spend(histories, budget, generated_ratio=5.0):
    """Run every round, with templates that only match the default. Return the rounds' sizes."""
    allocation, sizes = Allocation(histories, budget), []
    while step := allocation.next_round(machines=1):
        sizes.append(step.size)
        for _ in range(step.size):
            kernel, ratio = ("generated", generated_ratio) if step.generated else ("gemm", 1.0)
            choice = {"kernel": kernel, "number": len(step.history.trials)}
            record = Record(Task("dense", "{}"), choice, ratio, 1.0)
            step.history.trials[record.name] = record
    return sizes


def task(calls=1):
    return History(Counter({Site(): calls}), seconds=1.0)


def test_trials_go_where_the_time_goes():
    often, seldom = task(calls=10), task()
    spend([seldom, often], Budget(100, 256, 64, None, None))
    assert len(often.trials) > 4 * len(seldom.trials) > 0


def test_every_limit_holds():
    tasks = [task(calls=100), task(), task()]
    sizes = spend(tasks, Budget(50, 21, 6, None, None))
    assert (sum(sizes), max(sizes), max(len(each.trials) for each in tasks)) == (50, 6, 21)


def test_the_generated_space_gets_more_trials_where_it_does_well():
    hopeful, hopeless = task(), task()
    spend([hopeful], Budget(64, 256, 4, None, None), generated_ratio=1.0)
    spend([hopeless], Budget(64, 256, 4, None, None), generated_ratio=5.0)
    assert len(hopeful.of_space(True)) > 2 * len(hopeless.of_space(True)) > 0
