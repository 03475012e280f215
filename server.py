"""The same as `fev4b-vllm serve`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    try:
        from fev4b_vllm.cli import main
    except ModuleNotFoundError as error:
        sys.exit(
            f'error: {error}. Run `pip install ".[cuda]"` for an NVIDIA GPU, or `uv sync --extra cpu` without one.'
        )
    sys.exit(main(["serve", *sys.argv[1:]], script_folder=Path(__file__).resolve().parent))
