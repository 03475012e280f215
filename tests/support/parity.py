"""The parity check: total-variation distance between served and reference probabilities."""

import random
import statistics

from tests.support.package import WORDS

MEAN_LIMIT, MAX_LIMIT = 0.02, 0.08  # in BF16
FP32_LIMIT, INT8_LIMIT = 1e-4, 0.05


def random_requests(count, seed=0):
    rng = random.Random(seed)

    def words(low, high):
        return " ".join(rng.choices(WORDS, k=rng.randint(low, high)))

    def question():
        match rng.choice(["noul", "choice", "score"]):
            case "noul":
                return {"type": "noul", "instructions": words(2, 6), "criteria": rng.choice([None, {"true": "late"}])}
            case "choice":
                names = rng.sample(WORDS, rng.randint(2, 8))
                return {"type": "choice", "criteria": {name: rng.choice([None, words(1, 3)]) for name in names}}
        return {"type": "score", "instructions": words(2, 6), "criteria": rng.sample(WORDS, rng.randint(2, 5))}

    return [
        {
            "state": rng.choice([words(3, 30), {"note": words(3, 12), "amount": 1.5}, [words(1, 4), 7]]),
            "questions": {f"q{index}": question() for index in range(rng.randint(1, 5))},
        }
        for _ in range(count)
    ]


REQUESTS = [
    *random_requests(36),
    {"state": " ".join(random.Random(1).choices(WORDS, k=1500)), "questions": random_requests(2)[1]["questions"]},
    {"state": "", "questions": {"wide": {"type": "choice", "criteria": {f"o{i}": None for i in range(255)}}}},
]


def probabilities(response):
    return [
        [1 - answer["noul"], answer["noul"]] if answer["type"] == "noul" else list(answer["probabilities"].values())
        for answer in response["answers"].values()
    ]


def distances(found, expected):
    """(mean, max) over all questions. Both hold, for each request, a list of probabilities for each question."""
    each = [
        sum(abs(p - q) for p, q in zip(served, wanted, strict=True)) / 2
        for questions in zip(found, expected, strict=True)
        for served, wanted in zip(*questions, strict=True)
    ]
    return statistics.fmean(each), max(each)


def assert_parity(responses, expected, limit=MAX_LIMIT):
    mean, worst = distances(map(probabilities, responses), expected)
    print(f"total variation: mean {mean:.2g}, max {worst:.2g}")
    assert mean <= MEAN_LIMIT and worst <= limit, f"parity fails: mean {mean:.2g}, max {worst:.2g}"
