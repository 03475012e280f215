"""Gets the answers to labelled rows, from a target or from the file itself."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, cycle, zip_longest
from pathlib import Path

from fev4b_vllm.api.schema import Choice
from fev4b_vllm.errors import InputError, RequestFailed, TargetLost
from fev4b_vllm.tools.distributions import distributions
from fev4b_vllm.tools.evaluation.cases import Case, read_cases, require_labelled_questions
from fev4b_vllm.tools.evaluation.metrics import Outcome
from fev4b_vllm.tools.evaluation.repeats import Distinct, distinct_by_question
from fev4b_vllm.tools.evaluation.targets import check_flags
from fev4b_vllm.tools.evaluation.training_rows import OTHER_IDS, TrainingRows
from fev4b_vllm.tools.reading.rows import Row
from fev4b_vllm.tools.recording import Recording
from fev4b_vllm.tools.runner import run_in_order
from fev4b_vllm.tools.settings import EvalSettings
from fev4b_vllm.tools.source import QuestionsFile, Source
from fev4b_vllm.tools.target import NEEDS_A_MODEL, OpenTargets, Target

_OVERLAY = re.compile(r"adapter: overlay (.*?); questions: ")  # in a model's description
_HOW_TO_KEEP = (
    "eval saves no answers, so the {} that had arrived are lost. To keep them next time, run `fev4b-vllm batch` on "
    "the same input with --output answers.jsonl, which resumes where it stops. Then run `eval` on answers.jsonl, with "
    "the same flags for questions and columns, and without a server or a model."
)


@dataclass
class Run:
    """All rows, with one set of questions and one model."""

    asked: QuestionsFile | None
    cases: list[Case]
    reversed_cases: list[Case] = field(default_factory=list)  # with --check-order: one for each case with a choice
    unanswered: list[dict[str, object]] = field(default_factory=list)  # failed batch rows that are no valid case
    name: str | None = None  # its questions file or its model, if there are two runs
    model: str | None = None
    temperature: float | None = None  # the --temperature that was in force, if that is known

    @property
    def all_cases(self) -> list[Case]:
        return [*self.cases, *self.reversed_cases]

    @property
    def has_failures(self) -> bool:
        return bool(self.unanswered) or any(case.error for case in self.all_cases)

    @cached_property
    def distinct(self) -> dict[str, Distinct]:
        return distinct_by_question(self.cases, Case.labelled)

    @cached_property
    def outcomes(self) -> dict[str, list[Outcome]]:
        """By question, one outcome for each distinct message. It is cached, so read it only once answers exist."""
        return {name: [case.outcome(name) for case in rows.cases] for name, rows in self.distinct.items()}

    @cached_property
    def with_repeats(self) -> dict[str, list[Outcome]]:
        """By question, one outcome for each row. The list is empty for a question without repeats."""
        return {
            name: [case.outcome(name) for case in self.cases if name in case.labels] if rows.repeats else []
            for name, rows in self.distinct.items()
        }


@dataclass(frozen=True)
class Evaluation:
    runs: list[Run]
    training_rows: list[TrainingRows]  # these rows were removed from the runs

    @property
    def unknown_overlays(self) -> list[str]:
        """The folder names of overlays that answered, but whose folders weren't given."""
        answered = (name for run in self.runs for name in _OVERLAY.findall(run.model or ""))
        return sorted(set(answered) - {each.folder.name for each in self.training_rows})


async def ask_targets(
    source: Source, settings: EvalSettings, open_targets: OpenTargets, overlays: Sequence[Path], concurrency: int
) -> Evaluation:
    files: Sequence[QuestionsFile | None] = source.questions_files or [None]
    if settings.against_model is not None and len(files) > 1:
        raise InputError("Compare two models or two --questions files, not both at once.")
    rows = list(source.rows())
    runs = [Run(asked, read_cases(source, rows, asked, settings.first_level)) for asked in files]
    if settings.against_model is not None:
        runs.append(Run(runs[0].asked, list(map(replace, runs[0].cases))))
    evaluation = _checked(source, runs, settings, overlays)
    if settings.check_order:
        for run in runs:
            run.reversed_cases = [_reversed(case) for case in run.cases if choices(case)]
        if not any(run.reversed_cases for run in runs):
            raise InputError("--check-order reverses the options of choices, and no question is one.")

    try:
        async with open_targets(case.request.model for case in runs[0].cases) as targets:
            askers = list(zip(runs, cycle(targets)))
            await _ask(askers, concurrency)
    except TargetLost as error:
        answered = sum(bool(case.answers) for run in runs for case in run.all_cases)
        raise TargetLost(f"{error} {_HOW_TO_KEEP.format(answered)}" if answered else str(error)) from None
    for run, target in askers:
        run.model, run.temperature = str(target.identity), target.identity.temperature
        if len(runs) > 1:
            run.name = str(run.asked.path) if run.asked and len(targets) == 1 else target.identity.name
    return evaluation


def read_recording(source: Source, settings: EvalSettings) -> Evaluation:
    if settings.check_order or settings.against_model is not None or len(source.questions_files) > 1:
        raise InputError(f"--check-order, --against-model and a second --questions file ask again. {NEEDS_A_MODEL}")
    recording = Recording(source)
    if not recording.exists:
        raise InputError(f"{source.file.path} holds no answers of batch's. {NEEDS_A_MODEL}")

    rows, unanswered = [], []
    for row in map(recording.restored, source.rows()):
        if (error := recording.error(row)) and not _is_a_case(source, row, settings):
            unanswered.append({"line": row.line, "error": error})
        else:
            rows.append(row)
    run = Run(source.questions_file, read_cases(source, rows, None, settings.first_level), unanswered=unanswered)
    evaluation = _checked(source, [run], settings, settings.overlay_folder)
    for case in run.cases:
        case.error = recording.error(case.row)
        try:
            case.answers = {} if case.error else recording.distributions(case.row, case.request)
        except RequestFailed as error:
            raise source.file.fault(case.row, f"{error}. Give the --questions that batch had.") from None
    run.model, run.temperature = recording.model, recording.temperature
    return evaluation


def choices(case: Case) -> list[str]:
    return [name for name, question in case.request.questions.items() if isinstance(question, Choice)]


async def _ask(runs: Sequence[tuple[Run, Target]], concurrency: int) -> None:
    async def ask(work: tuple[Case, Target]) -> None:
        case, target = work
        try:
            case.answers = distributions(case.request, await target.decide(case.request))
        except RequestFailed as error:
            case.error = str(error)

    # The runs take turns, so that a second model's wrong name shows at once.
    in_turns = zip_longest(*([(case, target) for case in run.all_cases] for run, target in runs))
    items = list(filter(None, chain.from_iterable(in_turns)))
    await run_in_order(items, ask, concurrency=concurrency, total=len(items))
    for _, target in runs:
        await target.confirm()


def _is_a_case(source: Source, row: Row, settings: EvalSettings) -> bool:
    try:
        read_cases(source, [row], None, settings.first_level or 0)
    except InputError:
        return False
    return True


def _checked(source: Source, runs: list[Run], settings: EvalSettings, overlays: Sequence[Path]) -> Evaluation:
    """Takes the training rows out of the runs, and refuses what can't give a report, before anything is asked."""
    require_labelled_questions(source, [run.cases for run in runs])
    folders = dict.fromkeys(folder.expanduser().resolve() for folder in overlays)
    training_rows = [TrainingRows.among(runs[0].cases, folder) for folder in folders]
    trained = {place for each in training_rows for place in each.matches}
    for run in runs:
        labelled = {place for place, case in enumerate(run.cases) if case.labels}
        needed = labelled or set(range(len(run.cases)))  # --check-order needs no labels
        run.cases = [case for place, case in enumerate(run.cases) if place not in trained]
        if trained and needed <= trained:
            raise InputError(
                f"The overlay was trained on every labelled row of {source.file.path}, so none can test it. {OTHER_IDS}"
            )
    _require_labels(source, runs, settings)
    check_flags(settings, _labelled_types(runs))
    return Evaluation(runs, training_rows)


def _require_labels(source: Source, runs: Sequence[Run], settings: EvalSettings) -> None:
    labelled = [{name for case in run.cases for name in case.labels} for run in runs]
    if not (all(labelled) or settings.check_order):
        raise InputError(
            f"{source.file.path} has no labels. Name their column with --label-column QUESTION=COLUMN, "
            "or give each row `labels`, by question id."
        )
    if all(labelled) and not set.intersection(*labelled):
        raise InputError("The two --questions files share no labelled question. Give both the same ids.")


def _labelled_types(runs: Sequence[Run]) -> dict[str, set[str]]:
    """The question types of each labelled question id. Different rows may give one id different types."""
    kinds: dict[str, set[str]] = defaultdict(set)
    for case in chain.from_iterable(run.cases for run in runs):
        for name in case.labelled():
            kinds[name].add(case.request.questions[name].type)
    return kinds


def _reversed(case: Case) -> Case:
    questions = dict(case.request.questions)
    for name, question in questions.items():
        if isinstance(question, Choice):
            questions[name] = question.model_copy(update={"criteria": dict(reversed(question.criteria.items()))})
    return replace(case, request=case.request.model_copy(update={"questions": questions}))
