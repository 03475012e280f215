"""The queue in front of a fake device, on a clock that skips all waiting."""

import asyncio
import random
import selectors
from dataclasses import dataclass

import pytest

from fev4b_vllm.engine.interface import EngineInfo
from fev4b_vllm.errors import Overloaded
from fev4b_vllm.serving.admission import Admission
from fev4b_vllm.serving.caller import Caller
from fev4b_vllm.settings import QueueSettings
from tests.support.fake_device import FakeDevice, FakeReplicas

SDK_SECONDS = 10


class SkippingSelector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout):
        assert timeout is not None, "it would wait for ever"
        self.now += timeout
        return []


def simulate(scenario):
    selector = SkippingSelector()
    loop = asyncio.SelectorEventLoop(selector)
    loop.time = lambda: selector.now
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        return runner.run(scenario())


@dataclass
class Call:
    tokens: int
    outcome: str
    sent: float
    ended: float


class Machine:
    def __init__(self, at_warm_up, speed, limits=None, replicas=1, **timing):
        self.speed = speed  # of each replica
        self.admission = Admission(EngineInfo("fake", at_warm_up, 16384, replicas))
        self.limits = limits or QueueSettings()
        self.replicas = FakeReplicas([FakeDevice(lambda: self.speed, **timing) for _ in range(replicas)])
        self.clock = asyncio.get_running_loop().time

    def caller(self, kind="interactive", name=""):
        return Caller(kind, name, limits=self.limits, arrived=self.clock())

    async def run(self, caller, tokens):
        with self.admission.place(caller):
            async with self.admission.turn(caller, tokens) as replica:
                await self.replicas.run(tokens, replica)

    async def call(self, tokens, patience=SDK_SECONDS, **who):
        sent, outcome = self.clock(), "answered"
        try:
            async with asyncio.timeout(patience):
                await self.run(self.caller(**who), tokens)
        except Overloaded:
            outcome = "refused"
        except TimeoutError:
            outcome = "gave up"
        return Call(tokens, outcome, sent, self.clock())

    async def job(self, name, tokens, concurrency, seconds):
        """Like `batch`, it sends a new row after an answer, and waits a second after a refusal."""
        end, calls = self.clock() + seconds, []

        async def worker():
            while self.clock() < end:
                calls.append(await self.call(tokens, patience=None, kind="bulk", name=name))
                await asyncio.sleep(1 if calls[-1].outcome == "refused" else 0.002)

        await asyncio.gather(*(worker() for _ in range(concurrency)))
        return calls

    async def burst(self, *sizes):
        return [call.outcome for call in await asyncio.gather(*map(self.call, sizes))]

    async def arrivals(self, tokens, per_second, seconds, **who):
        rng, end, calls = random.Random(tokens), self.clock() + seconds, []
        while self.clock() < end:
            calls.append(asyncio.create_task(self.call(tokens, **who)))
            await asyncio.sleep(rng.expovariate(per_second))
        return calls


@pytest.mark.parametrize("at_warm_up", [13, 431, 5000])
def test_a_burst_that_fits_is_answered_whatever_the_warm_up_measured(at_warm_up):
    async def scenario():
        machine = Machine(at_warm_up, 431)
        for _ in range(3):
            assert await machine.burst(*[189] * 16) == ["answered"] * 16  # 7 s
        assert machine.admission.speed.tokens_per_second == pytest.approx(431, rel=0.01)

    simulate(scenario)


@pytest.mark.parametrize("seed", range(20))
def test_of_a_burst_just_those_are_refused_that_would_be_late(seed):
    rng = random.Random(seed)
    speed = 10 ** rng.uniform(2, 4.5)
    sizes = [int(speed * rng.uniform(0.02, 1)) for _ in range(40)]

    async def scenario():
        machine = Machine(speed * 10 ** rng.uniform(-1.5, 0.3), speed)
        return await asyncio.gather(*map(machine.call, sizes))

    tokens_ahead = 0
    for call in simulate(scenario):
        finish = (tokens_ahead + call.tokens) / speed
        assert call.outcome != "gave up"
        if call.outcome == "answered":
            tokens_ahead += call.tokens
        else:
            assert finish > 8.99 and call.ended < 4


@pytest.mark.parametrize(("speed", "tokens"), [(20_000, 500), (1000, 300), (400, 120), (70_000, 4000)])
def test_goodput_holds_when_the_speed_changes_tenfold_each_way(speed, tokens):
    phases, seconds = (speed, speed / 10, speed), 120

    async def scenario():
        machine, calls = Machine(speed, speed), []
        for machine.speed in phases:
            calls += await machine.arrivals(tokens, 2 * speed / tokens, seconds)
        return await asyncio.gather(*calls)

    calls = simulate(scenario)
    for number, phase in enumerate(phases):
        answered = [call for call in calls if call.outcome == "answered" and call.ended // seconds == number]
        assert len(answered) * tokens / seconds >= 0.9 * phase


@pytest.mark.parametrize(("flood", "rare"), [(100, 4000), (4000, 100)])
def test_neither_size_shuts_the_other_out(flood, rare):
    async def scenario():
        machine = Machine(2000, 2000)
        flooding = asyncio.create_task(machine.arrivals(flood, 3 * 2000 / flood, 200))
        await asyncio.sleep(20)
        calls = await asyncio.gather(*await machine.arrivals(rare, 0.3, 170))
        await asyncio.gather(*await flooding)
        return [call.outcome for call in calls]

    outcomes = simulate(scenario)
    # A fair share is about a quarter. Without room kept for them, no long one gets in.
    assert outcomes.count("answered") > len(outcomes) / 8 and "gave up" not in outcomes


def test_a_request_longer_than_the_timeout_only_has_to_start_in_time():
    async def scenario():
        machine = Machine(100, 100)
        assert (await machine.call(6000, patience=120)).outcome == "answered"
        short = asyncio.create_task(machine.burst(*[100] * 5))
        await asyncio.sleep(3)
        assert (await machine.call(6000, patience=120)).outcome == "answered"
        assert await short == ["answered"] * 5

    simulate(scenario)


def test_steady_clients_within_the_timeout_are_never_refused():
    async def scenario():
        machine = Machine(431, 431)

        async def client():
            return {(await machine.call(189)).outcome for _ in range(20)}

        return set().union(*await asyncio.gather(*(client() for _ in range(16))))

    assert simulate(scenario) == {"answered"}


def test_a_request_without_limits_waits_beside_those_that_are_refused():
    async def scenario():
        machine = Machine(100, 100, QueueSettings(max_queued_requests=50))

        async def wait_patiently():
            await machine.run(Caller(), 100)
            return machine.clock()

        patient = asyncio.gather(*(wait_patiently() for _ in range(60)))
        for seconds, outcome in ((1, "refused"), (30, "refused"), (25, "answered")):  # too many, too late, in time
            await asyncio.sleep(seconds)
            assert (await machine.call(100)).outcome == outcome
        assert max(await patient) == pytest.approx(60, abs=1)

    simulate(scenario)


def test_the_books_balance_under_random_arrivals_and_cancellations():
    async def scenario():
        limits = QueueSettings(max_queued_requests=10, queue_timeout=3, bulk_queue_timeout=2)
        rng, machine, calls = random.Random(0), Machine(3000, 1500, limits, replicas=2), []
        admission = machine.admission
        for _ in range(2000):
            who = {"kind": rng.choice(["interactive", "bulk"]), "name": rng.choice("abc")}
            calls.append(asyncio.create_task(machine.call(rng.choice([10, 300, 5000]), rng.uniform(0, 5), **who)))
            await asyncio.sleep(rng.choice([0, 0, 0.2]))
            assert admission.waiting + admission.running <= 10 + (10 + 5 + 4)  # later keys' even shares come on top
        assert {call.outcome for call in await asyncio.gather(*calls)} == {"answered", "refused", "gave up"}
        assert (admission.waiting, admission.running, admission.tokens) == (0, 0, 0)
        assert (await machine.call(5000, kind="bulk")).outcome == "answered"

    simulate(scenario)
