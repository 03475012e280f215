"""What the playground says when a run fails, and when the server or its models change."""

import os
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.playground.driving import KEY, assert_shows, button, field, give_key, run
from tests.support.server import wait_for

pytestmark = pytest.mark.slow

BUSY = {"detail": {"error_type": "rate_limit_error", "message": "Too much work is waiting."}}


def list_as(page, server, change):
    """From now on the page gets a changed list of models. Coming back to its window makes it ask at once."""
    listing = {"models": change(server.http.get("/v1/models").json()["models"])}
    page.route("**/v1/models", lambda route: route.fulfill(json=listing))
    page.evaluate("dispatchEvent(new Event('focus'))")


def test_the_token_count_leaves_a_failed_runs_error(page):
    run(page)
    counts = []
    page.route("**/v1/tokenize", lambda route: counts.append(route))
    page.route("**/v1/systemone", lambda route: route.fulfill(status=429, json=BUSY))
    field(page, "State").fill("Where is my parcel?")
    run(page)
    wait_for(lambda: page.title() and counts)  # Playwright runs handlers only during its own calls
    counts[0].continue_()
    expect(page.locator("#prompts")).to_contain_text("Where is my parcel?")
    expect(page.locator("#error")).to_contain_text("Too much work is waiting.")
    expect(page.locator("#run-status")).to_have_text("The run failed. These answers are older.")
    expect(page.get_by_text("This run")).to_have_count(0)

    page.unroute("**/v1/systemone")
    run(page)
    expect(page.locator("#error")).to_be_hidden()
    expect(page.locator("#run-status")).to_have_text("Up to date.")


@pytest.mark.parametrize("width", [1280, 360])
def test_errors_and_the_key_prompt_come_into_view(page, width):
    page.set_viewport_size({"width": width, "height": 500})
    run(page)
    page.locator(".answer").last.scroll_into_view_if_needed()
    page.route("**/v1/systemone", lambda route: route.fulfill(status=429, json=BUSY))
    run(page, lambda: field(page, "State").press("Control+Enter"))
    expect(page.locator("#error")).to_be_in_viewport(ratio=0.9)

    page.route("**/v1/*", lambda route: route.fulfill(status=401, json={}))
    field(page, "Description of level 2").fill("now")
    expect(page.get_by_label("API key")).to_be_in_viewport(ratio=0.9)
    expect(field(page, "Description of level 2")).to_be_focused()  # or the rest of the sentence would be a key
    page.keyboard.press("Control+Enter")
    expect(page.get_by_label("API key")).to_be_focused()


def test_a_crash_and_a_restart_with_other_models_between_two_runs(visit, start_fake, overlays):
    first = start_fake()
    page = visit(first)
    status, run_status = page.locator("#status"), page.locator("#run-status")
    expect(status).to_have_text("fev-4b is ready")
    before = run(page)
    old = first.post(before)
    first.process.kill()
    expect(status).to_have_text("The server is out of reach.")
    expect(run_status).not_to_have_text("Up to date.")

    second = start_fake("--port", first.port, "--temperature", 3, "--overlay", f"legal={overlays['legal']}")
    expect(page.locator("#model option")).to_have_text(["fev-4b", "legal"])
    expect(run_status).to_have_text("The model has changed since this run.")
    assert run(page) == before
    new = second.post(before)
    expect(run_status).to_have_text("Up to date.")
    for title, summary, response in zip(("This", "Previous"), page.locator(".summary").all(), (new, old), strict=True):
        assert_shows(page, f"{title} run", before, response.json())
        expect(summary).to_contain_text(response.headers["x-fev-identity"])


def test_the_header_follows_a_proxys_502(page):
    page.route("**/*", lambda route: route.fulfill(status=502, content_type="text/html", body="<h1>Bad Gateway</h1>"))
    expect(page.locator("#status")).to_contain_text("502")
    expect(page.locator("#status")).not_to_have_class("ready")
    page.unroute("**/*")
    expect(page.locator("#status")).to_have_text("fev-4b is ready")


def test_models_that_change_and_vanish_on_a_running_server(visit, fake_with_overlays):
    page = visit(fake_with_overlays)
    page.locator("#model").select_option("legal")
    run(page)
    list_as(page, fake_with_overlays, lambda models: [each | {"identity": "0" * 16} for each in models])
    expect(page.locator("#run-status")).to_have_text("The model has changed since this run.")

    # The answer's identity isn't in the page's list, so the page must list again by itself.
    page.unroute("**/v1/models")
    run(page)
    assert page.locator("#run-status").text_content() == "Up to date."

    list_as(page, fake_with_overlays, lambda models: models[:1])
    expect(page.locator("#model option:checked")).to_have_text("legal (not served)")
    expect(page.locator("#run-status")).to_have_text("The model has changed since this run.")
    list_as(page, fake_with_overlays, lambda models: [])
    expect(page.locator("#status")).to_have_text("The server has no model for this key.")


def test_a_key_that_may_use_one_overlay_only(visit, fake_with_overlays):
    page = visit(fake_with_overlays)
    list_as(page, fake_with_overlays, lambda models: [each for each in models if each["name"] == "legal"])
    expect(page.locator("#status")).to_have_text("legal is ready")
    assert run(page).get("model") == "legal"


def test_the_list_shows_a_long_name_whole(page, fake):
    list_as(page, fake, lambda models: [models[0] | {"name": "acme/support-tickets-2027-01"}, *models])
    page.reload()
    expect(page.locator("#model")).to_be_visible()
    width = page.locator("#model").bounding_box()["width"]
    page.locator("#model").evaluate("list => list.style.maxWidth = 'none'")
    assert page.locator("#model").bounding_box()["width"] == width


@pytest.mark.parametrize("variable", [{"FEV_API_KEY": ""}, {"TYPESAFE_DEFAULT_MODEL": "another-servers"}])
def test_the_python_snippet_runs_whatever_the_shell_has_set(page, variable):
    button(page, "Copy as Python").click()
    code = page.locator("#snippet-text").input_value().encode()
    printed = subprocess.check_output([sys.executable], input=code, env=os.environ | {"no_proxy": "*"} | variable)
    assert b'"urgency"' in printed


def test_a_reload_asks_for_the_key_again(visit, start_fake):
    page = visit(start_fake(env={"FEV_API_KEY": KEY}))
    give_key(page)
    field(page, "State").fill("my own text")
    expect(page.locator("#prompts")).to_contain_text("my own text")
    stored = page.evaluate("JSON.stringify(sessionStorage)")
    assert "my own text" in stored and KEY not in stored
    page.reload()
    expect(page.locator("#status")).to_have_text("The server needs a key.")
