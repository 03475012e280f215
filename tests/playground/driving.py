"""What a user does on the page, and what the page must then show."""

import json

import pytest
from playwright.sync_api import expect

KEY = "CANARY-0123456789"


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def field(scope, name):
    return scope.get_by_role("textbox", name=name, exact=True)


def question(page, number):
    return page.get_by_role("group", name=f"question {number}", exact=True)


def run(page, start=None):
    """The request that the page sent."""
    with page.expect_request("**/v1/systemone") as sent:
        (start or button(page, "Run").click)()
    sent.value.response().finished()
    expect(page.locator("#run-status")).not_to_have_text("Running…")
    return json.loads(sent.value.post_data)


def load(page, content):
    with page.expect_file_chooser() as chooser:
        button(page, "Load questions").click()
    chooser.value.set_files({"name": "mine.json", "mimeType": "application/json", "buffer": content})


def saved(page):
    with page.expect_download() as download:
        button(page, "Save questions").click()
    return download.value.path()


def assert_shows(page, title, request, response):
    for name, asked in request["questions"].items():
        answer = response["answers"][name]
        card = answer_card(page, title, name)
        if asked["type"] == "noul":
            bars = {"false": 1 - answer["noul"], "true": answer["noul"]}
        else:
            bars = answer["probabilities"]
        likeliest = max(bars, key=bars.get)
        assert [text.split(": ")[0] for text in card.locator(".label").all_text_contents()] == list(bars)
        assert card.locator(".number").all_text_contents() == [f"{p:.3f}" for p in bars.values()]
        widths = card.locator(".track").evaluate_all("all => all.map(t => t.firstChild.offsetWidth / t.offsetWidth)")
        assert widths == pytest.approx(list(bars.values()), abs=0.01)
        assert card.locator(".chosen .label").text_content().split(": ")[0] == likeliest
        verdict = f"score {answer['score']:.2f}" if "score" in answer else answer.get("choice", likeliest)
        assert card.locator("strong").text_content() == verdict


def answer_card(page, title, name):
    return page.get_by_role("group", name=f"{title}: {name}", exact=True)


def give_key(page, key=KEY):
    page.get_by_label("API key").fill(key)
    button(page, "Use key").click()


def paste(page, target, text):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    target.focus()
    page.evaluate("text => navigator.clipboard.writeText(text)", text)
    page.keyboard.press("Control+V")


def values(inputs):
    return inputs.evaluate_all("all => all.map(each => each.value)")
