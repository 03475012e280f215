"""A libcuda.so.1 that tells its version, and fails at everything else."""

import importlib.util
import json
import subprocess
from importlib import metadata
from pathlib import Path

CUDA_WHEEL = any("cpu" not in each.version for each in metadata.distributions(name="vllm"))

_NO_DEVICE = 100


def build_driver(folder, cuda_version=13000, needed_by=()):
    """`needed_by` are libraries that must be able to load with it."""
    listings = (subprocess.check_output(["nm", "-Du", library], text=True) for library in needed_by)
    symbols = {line.split()[-1] for listing in listings for line in listing.splitlines()}
    failing = {name for name in symbols if name.startswith("cu") and name[2].isupper()} - {"cuDriverGetVersion"}
    source = [f"int {name}() {{ return {_NO_DEVICE}; }}" for name in failing]
    source.append(f"int cuDriverGetVersion(int *version) {{ *version = {cuda_version}; return 0; }}")
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input="\n".join(source), text=True, check=True)
    return folder


def build_driver_for_vllm(folder):
    """With `folder` in LD_LIBRARY_PATH, the official wheel's compiled libraries load."""
    return build_driver(folder, needed_by=Path(importlib.util.find_spec("vllm").origin).parent.rglob("*.so"))


def variables_for(card, driver):
    """With these, `tests.support.fake_cli` runs its engine on the stand-in card. `host.py` describes `card`."""
    return {"ENGINE": "tests.support.card.host", "CARD": json.dumps(card), "LD_LIBRARY_PATH": str(driver)}
