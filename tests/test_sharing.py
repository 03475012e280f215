"""How classes and keys share a fake device, on a clock that skips all waiting."""

import asyncio
from collections import Counter

import pytest

from fev4b_vllm.settings import QueueSettings
from tests.test_admission import Machine, simulate


def tokens_answered(calls, start, end):
    return sum(call.tokens for call in calls if call.outcome == "answered" and start < call.ended <= end)


@pytest.mark.parametrize(
    ("speed", "replicas", "row"),
    [(40_000, 1, 150), (40_000, 1, 8000), (20_000, 3, 150), (20_000, 3, 4000), (500, 1, 1000), (500, 2, 1000)],
)
def test_a_job_delays_live_calls_little_and_keeps_the_engine_busy(speed, replicas, row):
    seconds, longest_rise = max(3, 30 * row / speed), max(0.1, 2 * row / speed)

    async def scenario():
        machine = Machine(speed * replicas, speed, replicas=replicas, floor=0.004, host=0.001, overlaps=replicas == 1)
        alone = await machine.call(100)
        job = asyncio.create_task(machine.job("job", row, 32 * replicas, seconds))
        live = await asyncio.gather(*await machine.arrivals(100, min(20, speed / 1000), seconds))
        return alone, live, await job

    alone, live, rows = simulate(scenario)
    assert {call.outcome for call in live} == {"answered"}
    assert max(call.ended - call.sent for call in live) <= alone.ended + longest_rise
    assert tokens_answered(live + rows, 0, seconds) > 0.9 * speed * replicas * seconds


def test_a_job_gets_large_steps_while_it_has_the_server_to_itself():
    async def scenario():
        machine = Machine(8000, 8000, floor=0.03)

        async def share_of_capacity():
            start = machine.clock()
            return tokens_answered(await machine.job("job", 150, 32, 5), start, start + 5) / (5 * 8000)

        at_first = await share_of_capacity()
        await machine.call(100)
        after_a_live_call = await share_of_capacity()
        await asyncio.sleep(300)
        return at_first, after_a_live_call, await share_of_capacity()

    at_first, after_a_live_call, much_later = simulate(scenario)
    assert min(at_first, much_later) > 0.9 > after_a_live_call


@pytest.mark.parametrize(("speed", "row", "seconds"), [(20_000, 150, 5), (200, 500, 600)])
def test_jobs_with_different_keys_get_even_shares(speed, row, seconds):
    async def scenario():
        machine = Machine(speed, speed)
        jobs = [("a", row, 16), ("b", 3 * row, 4), ("c", row // 2, 64)]
        return await asyncio.gather(*(machine.job(*job, seconds) for job in jobs))

    for calls in simulate(scenario):
        assert tokens_answered(calls, 0, seconds) == pytest.approx(speed * seconds / 3, rel=0.1)


def test_a_second_job_with_the_same_key_is_not_shut_out():
    async def scenario():
        machine = Machine(200, 200)
        first = asyncio.create_task(machine.job("", 530, 16, 700))
        await asyncio.sleep(100)
        return (await asyncio.gather(first, machine.job("", 470, 16, 600)))[1]

    assert tokens_answered(simulate(scenario), 100, 700) > 200 * 600 / 4


@pytest.mark.parametrize("row", [50, 6000])
def test_in_an_overload_bulk_work_gets_a_tenth_and_live_calls_end_in_time(row):
    async def scenario():
        machine = Machine(2000, 2000)
        job = asyncio.create_task(machine.job("job", row, 8, 300))
        return await asyncio.gather(*await machine.arrivals(400, 10, 300)), await job

    live, rows = simulate(scenario)
    assert tokens_answered(rows, 0, 300) / (2000 * 300) == pytest.approx(0.1, abs=0.02)
    assert tokens_answered(live, 0, 300) / (2000 * 300) > 0.85
    assert "gave up" not in {call.outcome for call in live}


def test_one_keys_flood_is_refused_and_another_keys_calls_are_not():
    async def scenario():
        machine = Machine(2000, 2000)
        flood = asyncio.create_task(machine.arrivals(200, 30, 60, name="flood"))
        calls = await asyncio.gather(*await machine.arrivals(500, 1, 60, name="other"))
        return await asyncio.gather(*await flood), calls

    flood, calls = simulate(scenario)
    assert {call.outcome for call in calls} == {"answered"}
    assert {call.outcome for call in flood} == {"answered", "refused"}


def test_behind_a_row_that_outlasts_the_timeout_a_live_call_is_refused_in_time():
    async def scenario():
        machine = Machine(100, 100)
        row = asyncio.create_task(machine.call(3000, patience=None, kind="bulk"))
        await asyncio.sleep(1)
        return await machine.call(100), await row

    assert [call.outcome for call in simulate(scenario)] == ["refused", "answered"]


def test_a_bulk_request_waits_longer_but_is_told_before_a_proxy_gives_up():
    async def scenario():
        machine = Machine(100, 100)
        return await asyncio.gather(*(machine.call(300, patience=60, kind="bulk") for _ in range(30)))

    calls = simulate(scenario)
    assert Counter(call.outcome for call in calls) == {"answered": 7, "refused": 23}
    assert all(20 <= call.ended <= 21 for call in calls if call.outcome == "refused")


def test_a_request_with_several_prompts_may_use_every_replica():
    async def scenario():
        machine = Machine(200, 100, replicas=2)
        caller, turn = machine.caller(), machine.admission.turn
        async with turn(caller, 10) as first, turn(caller, 10) as second, turn(caller, 10, prompts=2) as third:
            return {first, second}, third

    assert simulate(scenario) == ({0, 1}, None)


def test_a_full_queue_leaves_each_job_its_share():
    async def scenario():
        machine = Machine(2000, 2000, QueueSettings(max_queued_requests=8))
        return await asyncio.gather(machine.job("a", 500, 16, 100), machine.job("b", 500, 16, 100))

    for calls in simulate(scenario):
        assert tokens_answered(calls, 0, 100) == pytest.approx(2000 * 100 / 2, rel=0.1)


def test_bulk_requests_with_several_prompts_keep_every_replica_busy():
    async def scenario():
        machine, replicas = Machine(8000, 2000, replicas=4), []

        async def row():
            async with machine.admission.turn(machine.caller("bulk"), 2000, prompts=2) as replica:
                replicas.append(replica)
                await asyncio.sleep(1)

        await asyncio.gather(*(row() for _ in range(8)))
        return machine.clock(), Counter(replicas)

    assert simulate(scenario) == (pytest.approx(2), dict.fromkeys(range(4), 2))
