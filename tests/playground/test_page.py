"""The playground in Chromium, against the fake engine, whose answers depend on every token of the prompt."""

import ast
import json
import os
import random
import re
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from fev4b_vllm.tools.source import QuestionsFile
from tests.playground.driving import KEY, assert_shows, button, field, give_key, load, question, run, saved
from tests.support.server import FAKE_CLI, ROOT, wait_for
from tests.support.tools import EXAMPLES, read_jsonl

pytestmark = pytest.mark.slow

# JavaScript's JSON would reorder, round or drop some of this, and a shell or a page would run some.
MARKUP = "<img src=x onerror=alert(1)></textarea><script>alert(1)</script>"
AWKWARD_STATE = (
    '{"b": 1.0, "2": 12345678901234567890, "1": [1e2, true, null, "$(exit 1) `x` \'\\nEND\\n\\/ \\ud83d\\ude00"]}'
)
AWKWARD_QUESTIONS = {
    "2": {"type": "choice", "criteria": {"10": None, "9": "", "__proto__": {"2": 1.0, "1": []}, MARKUP: "a\r\nb"}},
    "1": {"type": "score", "instructions": ["rate", {"it": 1e21}], "criteria": [MARKUP, "", {"top": True}]},
    "__proto__": {"type": "noul", "criteria": {"false": " no "}},
    MARKUP: {"type": "noul", "instructions": MARKUP},
}


def test_each_example_runs_and_shows_the_servers_numbers(page, fake):
    for example in page.locator("#examples button").all():
        example.click()
        request = run(page)
        response, counted = fake.decide(request), fake.http.post("/v1/tokenize", json=request).json()
        assert_shows(page, "This run", request, response)
        tokens = response["usage"]["input_tokens"]
        expect(page.locator(".summary").first).to_contain_text(re.compile(rf"{tokens} tokens, [\d,]+ ms \(model: "))
        expect(page.locator("#tokens")).to_have_text(f"{tokens} of 16,384 tokens")
        assert page.locator("#prompts pre").all_text_contents() == counted["prompts"]
    assert request["state"] == "", "the last example is the blank one"


def test_after_an_edit_the_last_run_stays_beside_the_new_one(page, fake):
    before = run(page)
    field(page, "State").fill("Where is my parcel?")
    button(page, "Remove question 1").click()
    expect(page.locator("#run-status")).to_have_text("Edited since this run.")
    for _ in range(2):  # the same request again keeps the comparison
        after = run(page)
        assert_shows(page, "This run", after, fake.decide(after))
        assert_shows(page, "Previous run", before, fake.decide(before))
    new, old = (page.get_by_role("group", name=f"{title} run: team").bounding_box() for title in ("This", "Previous"))
    assert new["y"] == old["y"] and new["x"] + new["width"] < old["x"]
    expect(page.get_by_text("Not asked in this run.")).to_be_visible()


def test_a_request_built_by_keyboard_alone(page):
    def go_to(name, key="Tab"):
        for _ in range(60):
            if page.evaluate("document.activeElement.ariaLabel ?? document.activeElement.textContent") == name:
                return
            page.keyboard.press(key)
        raise AssertionError(f"{name} is out of the keyboard's reach")

    def press(name, key="Tab"):
        go_to(name, key)
        page.keyboard.press("Enter")

    def write(name, text):
        go_to(name)
        page.keyboard.type(text)

    press("Blank")
    write("State", "hello")
    write("Instructions", "Polite?")
    press("Add choice")
    write("Name of option 1", "a")
    write("Name of option 2", "b")
    write("Description of option 2", "bee")
    press("Add option")
    page.keyboard.type("c")
    press("Move option 3 up")
    page.keyboard.press("Enter")  # the focus has moved with it
    page.keyboard.press("Enter")  # and at the top, nothing happens
    press("Add noul")
    go_to("Type")
    page.keyboard.press("End")
    write("Description of level 0", "low")
    write("Description of level 1", "high")
    press("Move question 3 up", "Shift+Tab")
    press("Remove question 1", "Shift+Tab")
    expect(button(page, "Remove question 1")).to_be_focused()
    press("Undo", "Shift+Tab")
    request = run(page, lambda: page.keyboard.press("Control+Enter"))
    assert json.dumps(request) == json.dumps(
        {
            "model": "fev-4b",
            "state": "hello",
            "questions": {
                "question_1": {"type": "noul", "instructions": "Polite?"},
                "question_3": {"type": "score", "criteria": ["low", "high"]},
                "question_2": {"type": "choice", "criteria": {"c": None, "a": None, "b": "bee"}},
            },
        }
    )


def test_awkward_text_reaches_the_model_the_page_the_file_and_the_snippets_unchanged(visit, start_fake):
    server = start_fake(env={"FEV_API_KEY": KEY})
    page = visit(server, permissions=["clipboard-read", "clipboard-write"])
    give_key(page)
    expect(page.locator("#status")).to_have_text("fev-4b is ready")
    load(page, json.dumps(AWKWARD_QUESTIONS).encode())
    expect(page.locator("#notice")).to_contain_text("Loaded mine.json")
    page.get_by_role("radio", name="JSON").check()
    field(page, "State").fill(AWKWARD_STATE)

    request = {"model": "fev-4b", "state": json.loads(AWKWARD_STATE), "questions": AWKWARD_QUESTIONS}
    response = server.decide(request)
    assert json.dumps(run(page)) == json.dumps(request)
    assert_shows(page, "This run", request, response)
    expect(page.locator("#prompts")).to_contain_text(MARKUP)
    assert page.locator("main img, main script").count() == 0
    assert json.dumps(QuestionsFile.read(saved(page)).document) == json.dumps(AWKWARD_QUESTIONS)

    for name, interpreter in (("curl", ["sh"]), ("Python", [sys.executable])):
        button(page, f"Copy as {name}").click()
        expect(page.locator("#snippet-text")).to_have_value(re.compile("^curl" if name == "curl" else "^import"))
        code = wait_for(lambda: copied(page))
        assert KEY not in code
        environment = os.environ | {"FEV_API_KEY": KEY, "no_proxy": "*"}
        printed = subprocess.check_output(interpreter, input=code.encode(), env=environment)
        assert json.loads(printed)["answers"] == response["answers"]


def test_the_chosen_model_answers_and_is_in_the_snippets(visit, fake_with_overlays, page):
    assert not page.get_by_role("combobox", name="Model").count()  # on a server with one
    server, page = fake_with_overlays, visit(fake_with_overlays)
    expect(page.locator("#status")).to_have_text("4 models are ready")
    choice = page.get_by_role("combobox", name="Model")
    assert choice.locator("option").all_text_contents() == ["fev-4b", "support", "legal", "acme/sales"]
    before = run(page)
    choice.select_option("legal")
    expect(page.locator("#run-status")).to_have_text("The model has changed since this run.")
    after = run(page)
    assert (before["model"], after) == ("fev-4b", before | {"model": "legal"})
    assert_shows(page, "This run", after, server.decide(after))
    assert_shows(page, "Previous run", before, server.decide(before))
    assert page.locator(".summary h3").all_text_contents() == ["This run: legal", "Previous run: fev-4b"]

    for name, interpreter in (("curl", ["sh"]), ("Python", [sys.executable])):
        button(page, f"Copy as {name}").click()
        expect(page.locator("#snippet-text")).to_have_value(re.compile("^curl" if name == "curl" else "^import"))
        code = page.locator("#snippet-text").input_value().encode()
        printed = subprocess.check_output(interpreter, input=code, env=os.environ | {"no_proxy": "*"})
        assert json.loads(printed)["answers"] == server.decide(after)["answers"]


def test_a_chosen_model_that_is_gone_after_a_restart_is_refused_not_replaced(visit, start_fake, overlays):
    first = start_fake("--overlay", f"legal={overlays['legal']}")
    page = visit(first)
    page.get_by_role("combobox", name="Model").select_option("legal")
    first.__exit__()
    button(page, "Run").click()
    expect(page.locator("#status")).to_have_text("The server is out of reach.")
    start_fake("--port", first.port)
    expect(page.locator("#status")).to_have_text("fev-4b is ready")
    assert run(page)["model"] == "legal"
    expect(page.locator("#error")).to_contain_text("Unknown model")


def copied(page):
    code = page.evaluate("navigator.clipboard.readText()")
    return code == page.locator("#snippet-text").input_value() and code


def test_without_a_clipboard_the_snippet_is_selected(page):
    page.evaluate("delete Navigator.prototype.clipboard")  # as on plain HTTP from another machine
    button(page, "Copy as curl").click()
    expect(page.locator("#snippet-status")).to_have_text("Press Ctrl+C to copy it.")
    assert page.evaluate("document.activeElement.selectionEnd") == len(page.locator("#snippet-text").input_value())


def test_the_pages_json_keeps_what_pythons_does(page):
    draw = random.Random(1)

    def text():
        return "".join(draw.choices('12a"\\/,:[]{} \n\t\x00\u2028é😀', k=draw.randrange(4)))

    def value(depth):
        kinds = [text, lambda: draw.choice([None, True, False, 1.0, -0.0, 1e-7, 1e22, -3, 2**70, draw.random()])]
        if depth:
            kinds.append(lambda: [value(depth - 1) for _ in range(draw.randrange(4))])
            kinds.append(lambda: {text(): value(depth - 1) for _ in range(draw.randrange(5))})
        return draw.choice(kinds)()

    values = [value(4) for _ in range(2000)]
    texts = [json.dumps(each, indent=draw.choice([None, "\t"]), ensure_ascii=draw.random() < 0.5) for each in values]
    rewrite = """async (texts) => {
        const json = await import("./playground/json.js");
        const styles = [json.JSON_STYLE, json.COMPACT_STYLE, json.PYTHON_STYLE];
        const inEachStyle = (text) => styles.map((style) => json.write(json.parse(text), style));
        return JSON.stringify(JSON.parse(texts).map(inEachStyle));
    }"""
    rewritten = json.loads(page.evaluate(rewrite, json.dumps(texts)))
    for original, (indented, compact, python) in zip(values, rewritten, strict=True):
        assert {repr(json.loads(indented)), repr(json.loads(compact)), repr(ast.literal_eval(python))} == {
            repr(original)
        }


def test_saved_questions_serve_batch(page, fake, tmp_path):
    output = tmp_path / "answers.jsonl"
    flags = ("--questions", saved(page), "--state-column", "message", "--url", fake.url, "--output", output)
    subprocess.run([*FAKE_CLI, "batch", EXAMPLES / "messages.csv", *flags], cwd=ROOT, check=True)
    assert list(read_jsonl(output)[0]["response"]["answers"]) == ["refund", "team", "urgency"]


def test_loading_takes_what_the_tools_take_and_loses_nothing_otherwise(page):
    before = saved(page).read_text()
    refused = {
        b"{": "JSON",
        b"[]": "an object of questions",
        b'{"a": {"type": "noul"}, "a": {"type": "noul"}}': 'The key "a" is repeated',
        b'{"a": {"type": "noul", "instruction": "x"}}': 'unknown field "instruction"',
        b'{"a": {"type": "noul", "criteria": {"yes": "x"}}}': '"true" and "false"',
        b'{"a": {"type": "choice", "criteria": ["x"]}}': "must be an object",
        b'{"caf\xe9": {"type": "noul"}}': "UTF-8",
    }
    for content, cause in refused.items():
        load(page, content)
        expect(page.locator("#file-error")).to_contain_text(cause)
    assert saved(page).read_text() == before

    whole = json.loads((EXAMPLES / "typed-request.json").read_bytes())
    annotated = {name: asked | {"label": 1, "src": "x"} for name, asked in whole["questions"].items()}
    for document in (whole, annotated):
        load(page, json.dumps(document, indent=1).replace("\n", "\r\n").encode("utf-8-sig"))
        expect(page.locator("#notice")).to_contain_text("Loaded")
        button(page, "Remove question 1").click()
        button(page, "Undo").click()
        expect(page.locator("#notice")).to_contain_text("Loaded")
        assert json.loads(saved(page).read_bytes()) == whole["questions"]
        button(page, "Undo").click()
    assert saved(page).read_text() == before


def test_errors_appear_at_their_fields(page):
    def assert_only_error(at, message):
        expect(at).to_have_accessible_description(re.compile(message))
        expect(page.locator("[aria-invalid=true]")).to_have_count(1)
        button(page, "Run").click()
        expect(at).to_be_focused()
        assert page.locator(".answer").count() == 0

    state, second = field(page, "State"), question(page, 2)
    page.get_by_role("radio", name="JSON").check()
    for text, message in (("{", "Not valid JSON"), ('{"a": 1, "a": 2}', "repeated"), ("5", "a string, an object")):
        state.fill(text)
        assert_only_error(state, message)
    state.fill("{}")
    for name, text in (("Id", "refund"), ("Name of option 3", "billing")):
        field(second, name).fill(text)
        assert_only_error(field(second, name), "called the same")
        field(second, name).fill("other")
    for _ in range(2):
        button(page, "Remove level 0").click()
    assert_only_error(button(page, "Add level"), "at least 2 levels")

    from_the_server = {
        "Instructions": {"type": "noul", "instructions": 5},
        "Meaning of false": {"type": "noul", "criteria": {"false": 5}},
        "Description of option 2": {"type": "choice", "criteria": {"2": None, "1": 5}},
        "Description of level 1": {"type": "score", "criteria": ["low", 5]},
    }
    for name, asked in from_the_server.items():
        load(page, json.dumps({"fine": {"type": "noul"}, "0": asked}).encode())
        assert_only_error(field(question(page, 2), name), "a string, an object")


def test_a_prompt_that_is_too_long(page):
    field(page, "State").fill("~" * 20_000)
    expect(page.locator("#tokens")).to_have_text(re.compile(r"20,\d+ of 16,384 tokens, 3,\d+ too many"))
    run(page)
    expect(page.locator("#error")).to_contain_text("--max-model-len")


def test_a_noul_without_wording_gets_a_hint(page):
    hint = page.get_by_text("The model never sees a question's id")
    expect(hint).to_have_count(0)
    field(question(page, 1), "Instructions").fill(" ")
    expect(hint).to_be_visible()
    field(question(page, 1), "Meaning of true").fill("wants money back")
    expect(hint).to_have_count(0)


def test_loading_then_a_key_that_stays_in_memory_and_is_rotated(visit, start_fake, engine, tmp_path):
    (tmp_path / "keys").write_text(f"me {KEY}")
    engine.hold()
    server = start_fake("--api-key-file", tmp_path / "keys", wait="Loading")
    page = visit(server)
    status, key = page.locator("#status"), page.get_by_label("API key")
    expect(status).to_contain_text("The model is loading")
    engine.release()
    expect(key).to_be_focused()
    for typed, message in (("ключ", "printable ASCII"), ("wrong", "refused that key")):
        key.fill(typed)
        key.press("Enter")
        expect(page.locator("#key-error")).to_contain_text(message)
    key.fill(KEY)
    key.press("Enter")
    expect(status).to_have_text("fev-4b is ready")
    run(page)
    expect(page.locator(".answer")).to_have_count(3)
    assert page.context.storage_state() == {"cookies": [], "origins": []}
    assert KEY not in page.url + page.content() + key.input_value() + page.evaluate("JSON.stringify(sessionStorage)")

    (tmp_path / "keys").write_text(f"me {KEY}-2")
    wait_for(lambda: "again" in server.log)
    run(page)
    expect(key).to_be_visible()
    page.reload()
    expect(status).to_have_text("The server needs a key.")


def test_a_phone_in_dark_mode(visit, fake):
    page = visit(fake, viewport={"width": 320, "height": 640}, color_scheme="dark")
    expect(page.locator("#status")).to_have_text("fev-4b is ready")
    run(page)
    field(question(page, 2), "Name of option 1").fill("w" * 200)
    field(page, "State").fill("w" * 500)
    run(page)
    page.locator("summary").click()
    button(page, "Copy as Python").click()
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    colours = page.evaluate("['backgroundColor', 'color'].map(name => getComputedStyle(document.body)[name])")
    background, text = (max(map(int, re.findall(r"\d+", colour))) for colour in colours)
    assert background < 50 and text > 200
