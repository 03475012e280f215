"""The order of a fair queue, and what it predicts of that order."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from fev4b_vllm.serving.fair_queue import FairQueue

LARGEST = 50
# An item's flow and size, or None to pop one
histories = st.lists(st.none() | st.tuples(st.sampled_from("abc"), st.integers(1, LARGEST)), max_size=40)


def after(history):
    """Its items are (number, flow, size)."""
    queue = FairQueue()
    for number, event in enumerate(history):
        if event:
            queue.push(event[0], (number, *event), event[1])
        elif queue:
            queue.pop()
    return queue


def drain(queue):
    return [queue.pop() for _ in range(len(queue))]


@given(histories, st.lists(st.integers(1, LARGEST), min_size=3, max_size=3))
def test_whatever_came_before_busy_flows_get_even_shares_and_keep_their_order(history, sizes):
    queue = after(history + [event for event in zip("abc", sizes, strict=True) for _ in range(500 // event[1] + 1)])
    served, last = Counter(dict.fromkeys("abc", 0)), Counter()
    while max(served.values()) < 500:
        number, flow, size = queue.pop()
        assert number >= last[flow]
        last[flow], served[flow] = number, served[flow] + size
        assert max(served.values()) - min(served.values()) <= 2 * LARGEST


def test_an_idle_flow_saves_up_no_credit():
    queue = after([("a", 10), None] * 100 + [("a", 10), ("b", 10)] * 5)
    assert Counter(flow for _, flow, _ in drain(queue)[:4]) == {"a": 2, "b": 2}


@given(histories, st.sampled_from("abcd"))
def test_the_predicted_wait_is_short_by_at_most_one_item_of_each_other_flow(history, flow):
    predicted = after(history).size_ahead(flow)
    order = drain(after([*history, (flow, 1)]))
    ahead = sum(size for *_, size in order[: order.index((len(history), flow, 1))])
    assert predicted <= ahead <= predicted + 3 * LARGEST


@given(histories, st.integers(0, 300))
def test_discarding_sees_the_order_of_service_and_charges_nothing(history, limit):
    queue, kept = after(history), []
    count = len(queue)

    def is_hopeless(item, ahead):
        assert ahead == sum(size for *_, size in kept)
        if ahead + item[2] <= limit:
            kept.append(item)
        return item not in kept

    assert len(queue.discard_where(is_hopeless)) + len(kept) == count
    assert queue.size == sum(size for *_, size in kept)
    assert sorted(drain(queue)) == sorted(kept) and queue.size == 0
