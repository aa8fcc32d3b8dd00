"""The tree of sums, and the scheduler on fake actors that run on a virtual clock."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from auxfed import RunError
from auxfed.backends import sums
from auxfed.backends.scheduler import Call, Scheduler, WorkerLost
from auxfed_common.settings.operation import ExecutionSettings

COSTS = st.lists(st.integers(1, 10).map(lambda power: 3**power), min_size=1, max_size=60)


@dataclass(frozen=True)
class Bracketed:
    """A sum that remembers its order."""

    text: str

    def __add__(self, other):
        return Bracketed(f"({self.text}+{other.text})")


@given(COSTS, st.integers(1, 9), st.integers(1, 12))
def test_the_tasks_follow_the_workers_and_the_order_of_the_sum_does_not(costs, most, workers):
    def named(chunk):
        return Bracketed(str(chunk))

    def from_tasks(part):
        return (
            part.total(named)
            if part in tasks
            else from_tasks(part.halves[0]) + from_tasks(part.halves[1])
        )

    tree = sums.halved(costs, most, range)
    tasks = sums.tasks(tree, workers, workers, 20)
    assert [entry for chunk in tree.items() for entry in chunk] == list(range(len(costs)))
    assert max(map(len, tree.items())) <= most
    assert sum(task.size for task in tasks) == len(costs) and max(t.size for t in tasks) <= 20
    assert from_tasks(tree) == tree.total(named)


@pytest.mark.parametrize("workers", [1, 2, 4, 8])
def test_like_clients_make_one_task_for_each_worker(workers):
    tree = sums.halved(np.ones(1000), 7, range)
    assert len(sums.tasks(tree, workers, workers, 1000)) == workers


@dataclass(eq=False)
class Reply:
    time: float
    value: object


@dataclass(eq=False)
class FakeActor:
    node: str
    speed: float = 1
    fault: str | None = None
    free_at: float = 0
    killed: bool = False


class FakePool:
    """Starts these actors in turn, and then sound ones."""

    def __init__(self, size, *actors):
        self.size, self.clock, self.planned, self.started = size, 0.0, list(actors), []

    def wanted(self):
        return self.size

    def spawn(self):
        actor = self.planned.pop(0) if self.planned else FakeActor(f"node {len(self.started)}")
        self.started.append(actor)
        return actor, Reply(self.clock, WorkerLost() if actor.fault == "start" else actor.node)

    def send(self, name, seconds, actor):
        actor.free_at = max(actor.free_at, self.clock) + seconds / actor.speed
        value = {"die": WorkerLost(), "raise": ZeroDivisionError()}.get(actor.fault, name)
        return [Reply(np.inf if actor.fault == "hang" else actor.free_at, value)]

    def first_ready(self, replies, seconds):
        first = min(replies, key=lambda reply: reply.time, default=Reply(np.inf, None))
        self.clock = max(self.clock, min(first.time, self.clock + seconds))
        return first if first.time <= self.clock else None

    def read(self, reply):
        if isinstance(reply.value, Exception):
            raise reply.value
        return reply.value

    def is_advancing(self, actor):
        return actor.fault != "hang"

    def kill(self, actor):
        actor.killed = True

    def now(self):
        return self.clock


def started(pool, **settings):
    scheduler = Scheduler(pool, ExecutionSettings(**settings), queue=2, prompt=True)
    scheduler.await_workers(pool.size)
    return scheduler


def exchange(scheduler, pool, seconds, homes=()):
    """Returns the node on which each call finished."""
    for name, own in enumerate(seconds):
        home = homes[name] if homes else None
        scheduler.waiting.append(Call("steps", partial(pool.send, name, own), own, home))
    try:
        done = [scheduler.next() for _ in seconds]
    finally:
        scheduler.end_exchange()
    return [each.node for each in sorted(done, key=lambda each: each.reply)]


@pytest.mark.parametrize("workers", [2, 3, 5, 16])
def test_very_unequal_clients_are_shared_out_evenly(workers):
    costs = np.sort(np.random.default_rng(0).lognormal(0, 1.5, 500))[::-1]
    tasks = sums.tasks(sums.halved(costs, 20, range), workers, workers, 500)
    pool = FakePool(workers)
    exchange(started(pool), pool, [task.cost for task in tasks])
    assert pool.clock <= 1.15 * max(costs.sum() / workers, costs[0])
    assert len(tasks) <= 6 * workers


def test_a_slow_worker_takes_fewer_tasks():
    pool = FakePool(2, FakeActor("slow", speed=0.25), FakeActor("fast"))
    assert exchange(started(pool), pool, [1] * 20).count("slow") <= 5


def test_a_task_goes_to_the_node_that_has_its_rows():
    pool, homes = FakePool(3), ["node 2", "node 0", "node 1"]
    assert exchange(started(pool), pool, [1] * 3, homes) == homes


def test_no_worker_idles_while_another_has_all_the_rows():
    pool = FakePool(2)
    exchange(started(pool), pool, [1] * 4, ["node 1"] * 4)
    assert pool.clock == 2


@pytest.mark.parametrize("fault", ["die", "hang"])
def test_a_lost_workers_calls_run_again(fault):
    pool = FakePool(2, bad := FakeActor("bad", fault=fault))
    scheduler = started(pool, timeout_seconds=30)
    assert "bad" not in exchange(scheduler, pool, [1] * 8)
    assert bad.killed and scheduler.workers == 2 and scheduler.retries >= 1


def test_the_time_limit_follows_a_tasks_cost_and_doubles_after_a_failure():
    pool = FakePool(1, actor := FakeActor("first"))
    scheduler = started(pool)
    exchange(scheduler, pool, [1])
    exchange(scheduler, pool, [500])
    assert not actor.killed
    pool.planned, actor.speed = [FakeActor("second", speed=1 / 30)], 1 / 30
    assert exchange(scheduler, pool, [10]) == ["second"] and actor.killed


@pytest.mark.parametrize(("fault", "what"), [("die", "task"), ("start", "start-up")])
def test_retries_are_bounded(fault, what):
    pool = FakePool(1, *(FakeActor("bad", fault=fault) for _ in range(9)))
    with pytest.raises(RunError, match=f"the same {what} has now failed 3 times"):
        exchange(started(pool, retries=2), pool, [1])


def test_calls_of_an_abandoned_exchange_never_reach_the_next():
    pool = FakePool(2, bad := FakeActor("bad", fault="raise"))
    scheduler = started(pool)
    with pytest.raises(ZeroDivisionError):
        exchange(scheduler, pool, [1, 50, 1, 1, 1, 1])
    bad.fault = None
    scheduler.waiting.append(Call("steps", partial(pool.send, "new", 99)))
    assert scheduler.next().reply == "new"


def test_a_worker_that_joins_is_put_to_work():
    pool = FakePool(1)
    scheduler, pool.size = started(pool), 2
    assert set(exchange(scheduler, pool, [1] * 6)) == {"node 0", "node 1"}
