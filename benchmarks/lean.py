"""A chat model's answers with and without its lean: `python -m benchmarks.lean MODEL CLINC.jsonl BANKING77.csv`.

Neither the template nor the blank states were chosen on these questions. Each option gets the same number of messages.
Each prompt is asked once, and both variants come from its logits. The server leaves a score's lean in.
"""

import argparse
import json
import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax

from benchmarks.load import print_table
from fev4b_vllm import Fev4B
from fev4b_vllm.serving.prior_bias import BLANK_STATES
from tests.support.tools import read_csv

MESSAGES = {"noul": 80, "choice": 48, "score": 48}  # for each question, at most
RESAMPLES = 10_000


@dataclass(frozen=True)
class Trial:
    type: str
    instructions: str
    data: str
    options: dict[str, str]  # each option, and the published classes for which it is right; "" is all the others
    descriptions: Sequence[str] = ()  # of a choice's options
    round: int | None = 1  # the trial that it was written for; None is pooled with no others

    @property
    def question(self) -> dict[str, Any]:
        described = dict(zip_longest(self.options, self.descriptions))
        criteria = {"noul": None, "choice": described, "score": list(self.options)}[self.type]
        return {"type": self.type, "instructions": self.instructions, "criteria": criteria}

    def sample(self, rows: list[tuple[str, str]]) -> list[str]:
        """The messages for the first option come first."""
        chooser = random.Random(0)
        option_of = {name: option for option, classes in self.options.items() for name in classes.split()}
        sides = (
            [text for text, name in rows if option_of.get(name) == (option if classes else None)]
            for option, classes in self.options.items()
        )
        return [text for side in sides for text in chooser.sample(side, MESSAGES[self.type] // len(self.options))]


def noul(instructions: str, data: str, classes: str) -> Trial:
    return Trial("noul", instructions, data, {"yes": classes, "no": ""})


def described(instructions: str, data: str, **options: tuple[str, str]) -> Trial:
    """Each option has its description and its classes."""
    classes = {option: classes for option, (_, classes) in options.items()}
    return Trial("choice", instructions, data, classes, [text for text, _ in options.values()], round=2)


# Which published classes make an option of a choice or a level of a score right is model-labelled.
TRIALS = [
    noul("Is the message about money or a bank account?", "clinc", "banking"),
    noul("Is this about food?", "clinc", "kitchen_and_dining"),
    noul("Does the customer want a refund?", "banking", "request_refund Refund_not_showing_up"),
    noul("Is the customer asking about their PIN or passcode?", "banking", "change_pin pin_blocked passcode_forgotten"),
    noul("Was something lost or stolen?", "banking", "lost_or_stolen_card lost_or_stolen_phone"),
    Trial(
        "choice",
        "What does the customer want to do?",
        "banking",
        {
            "close the account": "terminate_account",
            "change the PIN": "change_pin",
            "activate a card": "activate_my_card",
            "get a refund": "request_refund",
            "edit personal details": "edit_personal_details",
            "exchange currency": "exchange_via_app",
        },
    ),
    Trial(
        "score",
        "How urgent is this message?",
        "banking",
        {
            "low: a general question": "age_limit country_support visa_or_mastercard fiat_currency_support",
            "medium: something doesn't work": "contactless_not_working top_up_failed virtual_card_not_working",
            "high: theft or fraud": "lost_or_stolen_card compromised_card cash_withdrawal_not_recognised",
        },
    ),
    Trial(
        "choice",
        "Which kind of transaction is this about?",
        "banking",
        {
            "card payment": "declined_card_payment card_payment_fee_charged",
            "cash withdrawal": "declined_cash_withdrawal cash_withdrawal_charge",
            "transfer": "failed_transfer transfer_fee_charged",
            "top-up": "top_up_failed top_up_by_card_charge",
        },
    ),
    Trial(
        "score",
        "How far did the transaction get?",
        "banking",
        {
            "it was refused": "declined_card_payment declined_cash_withdrawal declined_transfer",
            "it is still pending": "pending_card_payment pending_cash_withdrawal pending_transfer",
            "it went through": "card_payment_fee_charged cash_withdrawal_charge transaction_charged_twice",
        },
    ),
    Trial(
        "choice",
        "Who could help best?",
        "clinc",
        {
            "a driver or mechanic": "auto_and_commute",
            "a travel agent": "travel",
            "a cook or waiter": "kitchen_and_dining",
            "a bank clerk": "banking",
        },
    ),
    # Written after the results of the others, to resemble a question that was known to lean. So it is no fair test.
    Trial(
        "choice",
        "Which team should handle this?",
        "banking",
        {
            "cards": "card_arrival activate_my_card order_physical_card card_about_to_expire",
            "payments": "declined_card_payment pending_card_payment request_refund",
            "transfers": "failed_transfer cancel_transfer transfer_timing",
            "top_ups": "top_up_failed pending_top_up top_up_limits",
            "cash": "atm_support declined_cash_withdrawal wrong_amount_of_cash_received",
            "exchange": "exchange_rate exchange_charge fiat_currency_support",
            "account": "verify_my_identity edit_personal_details terminate_account",
        },
        descriptions=[
            "ordering, activating or replacing a card",
            "card payments and refunds",
            "sending and receiving money",
            "adding money to the account",
            "ATMs and withdrawals",
            "currencies and exchange rates",
            "identity checks and personal details",
        ],
        round=None,
    ),
    # The second trial: choices with descriptions, all written before any of their results.
    described(
        "Route this ticket to the right queue.",
        "banking",
        fraud=(
            "stolen cards and charges that the customer didn't make",
            "lost_or_stolen_card compromised_card card_payment_not_recognised direct_debit_payment_not_recognised",
        ),
        fees=(
            "questions and complaints about what we charge",
            "card_payment_fee_charged transfer_fee_charged cash_withdrawal_charge exchange_charge",
        ),
        delivery=("a card that is in the post", "card_arrival card_delivery_estimate"),
        verification=(
            "proof of identity or of the source of funds",
            "why_verify_identity unable_to_verify_identity verify_source_of_funds",
        ),
        access=("forgotten passcodes and blocked PINs", "passcode_forgotten pin_blocked"),
    ),
    described(
        "Pick the department that this request belongs to",
        "clinc",
        Dining=("Recipes, nutrition, groceries and table reservations", "kitchen_and_dining"),
        Motoring=("Vehicle care, fuel, directions and the commute", "auto_and_commute"),
        Finance=("Balances, payments, spending and interest", "banking"),
        Holidays=("Flights, lodging, luggage, visas and being abroad", "travel"),
    ),
    described(
        "Which help article would answer the customer?",
        "banking",
        mobile_wallets=("Using Apple Pay or Google Pay", "apple_pay_or_google_pay"),
        eligibility=("Who can open an account: age and country", "age_limit country_support"),
        virtual_cards=("Getting a virtual or disposable card", "getting_virtual_card get_disposable_virtual_card"),
        auto_top_up=("Adding money automatically", "automatic_top_up"),
        refunds=("Getting your money back for a purchase", "request_refund Refund_not_showing_up"),
        atm_trouble=("The machine kept your card or paid too little", "card_swallowed wrong_amount_of_cash_received"),
        transfer_times=("How long a transfer takes", "transfer_timing pending_transfer"),
        closing=("Deleting your account", "terminate_account"),
        rates=("How we set exchange rates", "exchange_rate"),
    ),
    described(
        "Which of our assistants should take this message?",
        "clinc",
        trip_planner=("helps with vacations, flights and foreign countries", "travel"),
        money_coach=("helps with bank accounts and bills", "banking"),
        chef=("helps with meals and places to eat", "kitchen_and_dining"),
        other=("anything that the others don't cover", ""),
    ),
    described(
        "What went wrong for the customer?",
        "banking",
        declined=(
            "A payment, withdrawal or transfer was refused.",
            "declined_card_payment declined_cash_withdrawal declined_transfer",
        ),
        duplicate=("They were charged more than once.", "transaction_charged_twice"),
        wrong_rate=(
            "The exchange rate was not what they expected.",
            "card_payment_wrong_exchange_rate wrong_exchange_rate_for_cash_withdrawal",
        ),
        delayed=(
            "Money is still pending or hasn't arrived.",
            "pending_card_payment pending_top_up transfer_not_received_by_recipient",
        ),
        lost=("Their card or phone is missing.", "lost_or_stolen_card lost_or_stolen_phone"),
        nothing=(
            "Nothing went wrong. They only ask for information.",
            "visa_or_mastercard age_limit fiat_currency_support top_up_limits",
        ),
    ),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("clinc", type=Path)
    parser.add_argument("banking", type=Path)
    parser.add_argument("--types", nargs="+", choices=MESSAGES, default=list(MESSAGES))
    parser.add_argument(
        "--answers", type=Path, help="saves the answers for a second run; delete it if the prompt changes"
    )
    arguments = parser.parse_args()
    data = {
        "clinc": [(row["state"], row["labels"]["topic"]) for row in map(json.loads, arguments.clinc.open())],
        "banking": [(row["text"], row["category"]) for row in read_csv(arguments.banking)],
    }
    trials = [trial for trial in TRIALS if trial.type in arguments.types]
    requests = [
        [
            {"state": state, "questions": {"q": trial.question}}
            for state in (*BLANK_STATES, *trial.sample(data[trial.data]))
        ]
        for trial in trials
    ]
    table = []
    hits: dict[tuple[str, str], list[NDArray[np.bool_]]] = {}
    for trial, logits in zip(trials, ask(arguments.model, requests, arguments.answers), strict=True):
        blanks, kept = np.split(logits, [len(BLANK_STATES)])
        both = np.stack([kept, log_softmax(kept - blanks.mean(axis=0), axis=1)])
        labels = np.repeat(range(len(trial.options)), len(kept) // len(trial.options))
        chosen = both.argmax(axis=2)
        if trial.round:
            hits.setdefault((trial.type, f"trial {trial.round}"), []).append(chosen == labels)
            if trial.type == "choice":
                hits.setdefault((trial.type, "both trials"), []).append(chosen == labels)
        commonest = [np.bincount(variant).max() / len(labels) for variant in chosen]
        nll = -both[:, range(len(labels)), labels].mean(axis=1)
        table.append([trial.type, trial.instructions, *accuracy([chosen == labels]), pair(commonest), pair(nll)])
    table += [[kind, f"pooled, {pool}", *accuracy(pooled), "", ""] for (kind, pool), pooled in sorted(hits.items())]
    header = ["type", "question", "accuracy, kept → removed", "gain (95% interval)", "commonest answer", "NLL"]
    print_table(header, sorted(table, key=lambda row: row[0]))


def ask(model: str, groups: list[list[dict[str, Any]]], kept: Path | None) -> list[NDArray[np.float64]]:
    """For each group, the log-probabilities: the logits but for a constant in each row, which changes no answer."""
    known = json.loads(kept.read_text()) if kept and kept.exists() else {}
    keys = [json.dumps([model, requests]) for requests in groups]
    if missing := {key: requests for key, requests in zip(keys, groups, strict=True) if key not in known}:
        with Fev4B(model=model, keep_lean=True, max_model_len=1024) as fev:
            for key, requests in missing.items():
                answers = [response["answers"]["q"] for response in fev.decide_many(requests, progress=True)]
                known[key] = [
                    [answer["noul"], 1 - answer["noul"]] if "noul" in answer else [*answer["probabilities"].values()]
                    for answer in answers
                ]
                if kept:
                    kept.write_text(json.dumps(known))
    return [np.log(known[key]) for key in keys]


def accuracy(hits: list[NDArray[np.bool_]]) -> list[str]:
    """The paired bootstrap draws messages within each question, so it says nothing about other questions."""
    random_rows = np.random.default_rng(0)
    gains = [removed.astype(int) - kept for kept, removed in hits]
    drawn = np.hstack([random_rows.choice(gain, (RESAMPLES, len(gain))) for gain in gains]).mean(axis=1)
    low, high = np.quantile(drawn, [0.025, 0.975])
    return [pair(np.hstack(hits).mean(axis=1)), f"{np.hstack(gains).mean():+.2f} ({low:+.2f} to {high:+.2f})"]


def pair(figures: Sequence[float]) -> str:
    return " → ".join(f"{figure:.2f}" for figure in figures)


if __name__ == "__main__":
    main()
