"""The playground keeps the user's work, and compares like with like."""

import json

import pytest
from playwright.sync_api import expect

from tests.playground.driving import answer_card, button, field, load, paste, question, run, saved, values

pytestmark = pytest.mark.slow

TOPICS = [f"topic_{number}" for number in range(77)]


def option_names(scope):
    return values(scope.get_by_label("Name of option"))


def test_a_reload_keeps_the_draft_and_the_model_for_this_tab_only(visit, fake_with_overlays):
    page = visit(fake_with_overlays)
    page.locator("#model").select_option("legal")
    button(page, "Agent's tool call").click()
    field(question(page, 1), "Instructions").fill("Is it safe?")
    before = run(page)
    button(page, "Add score").click()  # which is unfinished, and can't be saved
    page.reload()
    expect(field(question(page, 1), "Instructions")).to_have_value("Is it safe?")
    button(page, "Remove question 3").click()
    assert json.dumps(run(page)) == json.dumps(before)

    other_tab = page.context.new_page()
    other_tab.goto(page.url)
    expect(field(question(other_tab, 1), "Id")).to_have_value("refund")


def test_a_draft_that_the_browser_cannot_keep_is_named_and_no_older_one_returns(page):
    field(page, "State").fill("older")
    page.evaluate("() => { Storage.prototype.setItem = () => { throw new DOMException('full'); }; }")
    field(page, "State").fill("newer")
    expect(page.get_by_text("A reload will lose")).to_be_visible()
    page.reload()
    assert field(page, "State").input_value().startswith("I was charged twice")


def test_undo_outlasts_typing_and_loses_none_of_it(page):
    state = field(page, "State")
    button(page, "Remove option 2").click()
    button(page, "Remove question 2").click()
    state.fill("mine")
    button(page, "Product review").click()
    state.fill("typed over the example")
    button(page, "Undo").click()
    expect(state).to_have_value("mine")
    button(page, "Redo").click()
    expect(state).to_have_value("typed over the example")
    for _ in range(3):
        button(page, "Undo").click()
    expect(state).to_have_value("mine")
    assert values(field(page, "Id")) == ["refund", "team", "urgency"]
    assert option_names(page) == ["billing", "delivery", "technical"]


def test_answers_pair_by_question_and_not_by_id(page):
    def neighbours():
        pairs = page.locator(".pair:has(.answer)").all()
        return [pair.locator("h4").all_text_contents() for pair in pairs]

    button(page, "Add noul").click()
    run(page)
    button(page, "Remove question 4").click()
    button(page, "Add noul").click()
    field(question(page, 4), "Instructions").fill("Is it polite?")
    field(question(page, 1), "Id").fill("money_back")
    run(page)
    same = [["team", "team"], ["urgency", "urgency"]]
    assert neighbours() == [["money_back", "refund"], *same, ["question_4"], ["question_4"]]

    # A file has only ids to go by. One that the page made up says nothing.
    load(page, json.dumps({"money_back": {"type": "noul"}, "question_4": {"type": "noul"}}).encode())
    expect(page.locator("#notice")).to_contain_text("Loaded")
    run(page)
    assert neighbours() == [["money_back", "money_back"], ["question_4"], ["team"], ["urgency"], ["question_4"]]


def test_the_wordings_being_compared_are_shown_whole(page):
    wording = "Which of our teams should read this message first, if the customer is to have an answer by"
    for day in ("Monday", "Friday"):
        field(question(page, 2), "Instructions").fill(f"{wording} {day}?")
        field(page, "Description of option 1").fill(f"payments due on {day}")
        run(page)
    for title, day in (("This run", "Friday"), ("Previous run", "Monday")):
        card = answer_card(page, title, "team")
        text = card.get_by_text(f"{wording} {day}?")
        assert text.evaluate("p => p.scrollWidth <= p.clientWidth && p.scrollHeight <= p.clientHeight")
        expect(card.get_by_text(f"payments due on {day}")).to_be_visible()


def test_a_name_takes_no_hidden_characters(page):
    name, identifier = field(page, "Name of option 2"), field(question(page, 2), "Id")
    for target, text in ((name, "billing"), (identifier, "refund")):
        target.fill(text)
        target.press("Enter")
        expect(target).to_have_value(text)
        expect(target).to_have_accessible_description("An earlier one is called the same.")
    identifier.fill("team")
    for text in ("billing\n", " billing", "bill\u200bing"):
        name.fill("other")
        expect(name).to_have_accessible_description("")
        name.clear()
        paste(page, name, text)
        expect(name).to_have_accessible_description("An earlier one is called the same.")


def test_an_older_file_with_a_hidden_character_opens_whole_and_shows_it(page):
    questions = {"team": {"type": "choice", "criteria": {"billing": None, "billing\n": None}}}
    load(page, json.dumps(questions).encode())
    expect(question(page, 1)).to_contain_text(r'hidden characters: "billing\n"')
    assert run(page)["questions"] == json.loads(saved(page).read_bytes()) == questions
    assert page.locator(".label").all_text_contents() == ["billing", r'"billing\n"']


def test_pasted_lines_become_options_or_levels(page):
    button(page, "Add choice").click()
    paste(page, field(question(page, 4), "Name of option 1"), "\r\n".join(TOPICS) + "\r\n\r\n")
    assert option_names(question(page, 4)) == TOPICS
    button(page, "Undo").click()
    assert option_names(question(page, 4)) == ["", ""]
    paste(page, field(question(page, 4), "Name of option 1"), "x\n" * 256)
    expect(question(page, 4)).to_contain_text("256 lines")
    button(page, "Remove question 4").click()

    paste(page, field(page, "Name of option 1"), "sales\tnew orders\nother\t")  # two columns of a spreadsheet
    button(page, "Add score").click()
    paste(page, field(question(page, 4), "Description of level 0"), "low\nmiddle\nhigh")
    questions = run(page)["questions"]
    options = list(questions["team"]["criteria"].items())
    assert len(options) == 5 and options[:3] == [
        ("billing", "payments and refunds"),
        ("sales", "new orders"),
        ("other", None),
    ]
    assert questions["question_4"]["criteria"] == ["low", "middle", "high"]


def test_long_distributions_show_their_top_few_first_on_shared_rows(page, fake):
    runs = {}
    for title, topics in (("Previous run", TOPICS), ("This run", [*TOPICS[:0:-1], "new"])):
        load(page, json.dumps({"topic": {"type": "choice", "criteria": dict.fromkeys(topics)}}).encode())
        expect(field(page, "Name of option 1")).to_have_value(topics[0])
        runs[title] = fake.decide(run(page))["answers"]["topic"]["probabilities"]

    def shared_rows():
        columns = []
        for title, probabilities in runs.items():
            card = answer_card(page, title, "topic")
            labels = card.locator(".label").all_text_contents()
            numbers = [f"{probabilities[name]:.3f}" if name in probabilities else "not asked" for name in labels]
            assert card.locator(".number").all_text_contents() == numbers
            tops = card.locator(".bar").evaluate_all("all => all.map(bar => bar.getBoundingClientRect().top)")
            columns.append((labels, tops))
        assert columns[0] == columns[1]
        return columns[0][0]

    few = shared_rows()
    previous, latest = (sorted(each, key=each.get, reverse=True) for each in runs.values())
    assert len(few) <= 8 and few[:4] == latest[:4] and set(previous[:4]) <= set(few)
    button(page, "Show all 78").click()
    assert shared_rows() == [*latest, "topic_0"]


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"type": "score", "criteria": ["low"]}, "A score needs at least 2 levels."),
        ({"type": "choice", "criteria": {}}, "A choice needs at least 1 option."),
        ({"type": "choice", "criteria": dict.fromkeys(map(str, range(256)))}, "at most 255 options. Remove 1."),
        ({"type": "noul", "instructions": 5}, "a string, an object or an array"),
    ],
)
def test_save_refuses_what_batch_would_and_says_why(page, asked, message):
    downloads = []
    page.on("download", lambda download: downloads.append(download))
    load(page, json.dumps({"q": asked}).encode())
    expect(question(page, 1)).to_contain_text(message)
    button(page, "Save questions").click()
    expect(page.locator("[aria-invalid=true]")).to_be_focused()
    expect(page.get_by_label("Type")).not_to_be_focused()
    expect(page.get_by_text(message)).to_be_in_viewport()
    button(page, "Undo").click()
    assert "refund" in saved(page).read_text() and len(downloads) == 1


def test_save_needs_no_server(page):
    page.route("**/*", lambda route: route.abort())
    assert "refund" in saved(page).read_text()
    expect(page.get_by_text("Saved, but the server couldn't check")).to_be_visible()
