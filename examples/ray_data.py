"""Answers every row of a Parquet folder on a running Ray cluster, with one copy of the model on each GPU.

Usage: python examples/ray_data.py MODEL_DIR QUESTIONS.json INPUT_FOLDER STATE_COLUMN OUTPUT_FOLDER
"""

import json
import sys
from pathlib import Path
from typing import Any

import pyarrow
import ray

from fev4b_vllm import Fev4B, InvalidRequest

BATCH_ROWS = 1024  # several times what the engine takes in one step, so that it stays busy


class Decide:
    """Ray makes one of these for each GPU. It sets CUDA_VISIBLE_DEVICES first, so the engine sees only that GPU."""

    def __init__(self, model_dir: str, questions: dict[str, Any], state_column: str) -> None:
        self.fev = Fev4B(model_dir)  # its engine ends when this actor does, even if the actor is killed
        self.questions, self.state_column = questions, state_column

    def __call__(self, rows: pyarrow.Table) -> pyarrow.Table:
        results = list(self.fev.decide_many(map(self.request, rows[self.state_column].to_pylist())))
        errors = [str(result) if isinstance(result, InvalidRequest) else None for result in results]
        for name, question in self.questions.items():
            kind = question["type"]  # an answer has its value under this key: noul, choice or score
            values = [None if isinstance(each, InvalidRequest) else each["answers"][name][kind] for each in results]
            column = pyarrow.array(values, "string" if kind == "choice" else "float64")
            rows = rows.append_column(f"{name}.{kind}", column)
        return rows.append_column("fev_error", pyarrow.array(errors, "string"))

    def request(self, state: Any) -> dict[str, Any]:
        """An empty cell gives a request without a state, which is invalid. The model would otherwise guess."""
        is_empty = state is None or not str(state).strip()
        return {"questions": self.questions} | ({} if is_empty else {"state": state})


def main(model_dir: str, questions_file: str, source: str, state_column: str, output: str) -> None:
    questions = json.loads(Path(questions_file).read_bytes())
    ray.init(address="auto")  # without an address, Ray would start a cluster of its own
    gpus = int(ray.cluster_resources().get("GPU", 0))
    answered = ray.data.read_parquet(source).map_batches(
        Decide,
        fn_constructor_args=(str(Path(model_dir).absolute()), questions, state_column),
        compute=ray.data.ActorPoolStrategy(size=gpus or 1),
        num_gpus=1 if gpus else 0,
        batch_size=BATCH_ROWS,
        batch_format="pyarrow",
    )
    answered.write_parquet(output, mode=ray.data.SaveMode.ERROR)  # by default, a second run would add every row again


if __name__ == "__main__":
    if len(sys.argv) != 6:
        sys.exit(__doc__)
    main(*sys.argv[1:])
