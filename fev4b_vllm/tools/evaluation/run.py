"""Gets the answers to labelled rows, from a target or from the file itself."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from fev4b_vllm.api.schema import Choice, DecisionRequest
from fev4b_vllm.errors import InputError, RequestFailed
from fev4b_vllm.tools.distributions import distributions
from fev4b_vllm.tools.evaluation.cases import Case, read_cases, require_labelled_questions
from fev4b_vllm.tools.reading.rows import Row
from fev4b_vllm.tools.recording import Recording
from fev4b_vllm.tools.runner import run_all
from fev4b_vllm.tools.settings import EvalSettings
from fev4b_vllm.tools.source import QuestionsFile, Source, model_of
from fev4b_vllm.tools.target import NEEDS_A_MODEL, OpenTarget


@dataclass
class Run:
    """All rows, with one set of questions."""

    asked: QuestionsFile | None
    cases: list[Case]
    reversed_cases: list[Case] = field(default_factory=list)  # with --check-order: one for each case with a choice
    unanswered: list[dict[str, object]] = field(default_factory=list)  # rows of batch's that are no labelled request

    @property
    def has_failures(self) -> bool:
        return bool(self.unanswered) or any(case.error for case in (*self.cases, *self.reversed_cases))


@dataclass(frozen=True)
class Evaluation:
    model: str | None
    temperature: float | None  # the --temperature that was in force, if that is known
    runs: list[Run]


async def ask_target(source: Source, settings: EvalSettings, open_target: OpenTarget, concurrency: int) -> Evaluation:
    rows = list(source.rows())
    files: Sequence[QuestionsFile | None] = source.questions_files or [None]
    runs = [Run(asked, read_cases(source, rows, asked, settings.first_level)) for asked in files]
    _require_labels(source, runs, settings)
    if settings.check_order:
        for run in runs:
            run.reversed_cases = [_reversed(case) for case in run.cases if has_choice(case.request)]
        if not any(run.reversed_cases for run in runs):
            raise InputError("--check-order reverses the options of choices, and no question is one.")

    async with open_target(map(model_of, rows)) as target:

        async def ask(case: Case) -> None:
            try:
                case.answers = distributions(case.request, await target.decide(case.request))
            except RequestFailed as error:
                case.error = str(error)

        await run_all([case for run in runs for case in (*run.cases, *run.reversed_cases)], ask, concurrency)
        await target.confirm()
    return Evaluation(str(target.identity), target.identity.temperature, runs)


def read_recording(source: Source, settings: EvalSettings) -> Evaluation:
    if settings.check_order or len(source.questions_files) > 1:
        raise InputError(f"--check-order and a second --questions file ask the model again. {NEEDS_A_MODEL}")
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
    _require_labels(source, [run], settings)
    for case in run.cases:
        case.error = recording.error(case.row)
        try:
            case.answers = {} if case.error else recording.distributions(case.row, case.request)
        except RequestFailed as error:
            raise source.file.fault(case.row, f"{error}. Give the --questions that batch had.") from None
    return Evaluation(recording.model, recording.temperature, [run])


def has_choice(request: DecisionRequest) -> bool:
    return any(isinstance(question, Choice) for question in request.questions.values())


def _is_a_case(source: Source, row: Row, settings: EvalSettings) -> bool:
    try:
        read_cases(source, [row], None, settings.first_level or 0)
    except InputError:
        return False
    return True


def _require_labels(source: Source, runs: Sequence[Run], settings: EvalSettings) -> None:
    require_labelled_questions(source, [run.cases for run in runs])
    labelled = [{name for case in run.cases for name in case.labels} for run in runs]
    if not (all(labelled) or settings.check_order):
        raise InputError(
            f"{source.file.path} has no labels. Name their column with --label-column QUESTION=COLUMN, "
            "or give each row `labels`, by question id."
        )
    if all(labelled) and not set.intersection(*labelled):
        raise InputError("The two --questions files share no labelled question. Give both the same ids.")


def _reversed(case: Case) -> Case:
    questions = dict(case.request.questions)
    for name, question in questions.items():
        if isinstance(question, Choice):
            questions[name] = question.model_copy(update={"criteria": dict(reversed(question.criteria.items()))})
    return replace(case, request=case.request.model_copy(update={"questions": questions}))
