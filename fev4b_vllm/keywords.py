"""Messages name flags. A caller in Python gets the keywords in their place."""

import contextlib
import re
from collections.abc import Iterator

from fev4b_vllm.errors import InvalidRequest, StartupError
from fev4b_vllm.settings import EngineSettings, ModelSettings

_KEYWORDS = {*ModelSettings.model_fields, *EngineSettings.model_fields}
_FLAG = re.compile(r"(?<![^\s(])--(?P<negated>no-)?(?P<name>[a-z]+(-[a-z]+)*)(=(?P<value>[\w./:-]*\w))?")


@contextlib.contextmanager
def errors_name_keywords() -> Iterator[None]:
    try:
        yield
    except InvalidRequest as error:
        for problem in error.problems:
            problem["msg"] = _FLAG.sub(_keyword, problem["msg"])
        raise
    except StartupError as error:
        error.args = (_FLAG.sub(_keyword, str(error)),)
        raise


def _keyword(flag: re.Match[str]) -> str:
    name = flag["name"].replace("-", "_")
    if name not in _KEYWORDS:  # another program's
        return flag[0]
    if flag["negated"]:
        return f"{name}=False"
    return f'{name}="{flag["value"]}"' if flag["value"] else name
