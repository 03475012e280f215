import asyncio

import pytest

from fev4b_vllm.engine.client import EngineProcess
from fev4b_vllm.errors import StartupError
from fev4b_vllm.model.locate import load_model
from fev4b_vllm.settings import EngineSettings, ModelSettings


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["attention", "adapter", "batch", "int8"])
def test_each_check_catches_its_fault_in_vllm(fault, package, monkeypatch):
    monkeypatch.setenv("FAULT", fault)
    settings = EngineSettings(max_model_len=1024, enforce_eager=True, quantization="int8" if fault == "int8" else None)

    async def start():
        engine = EngineProcess(load_model(ModelSettings(model_dir=package)), settings, "tests.support.faulty_host")
        try:
            await engine.start()
        finally:
            await engine.close()

    with pytest.raises(
        StartupError, match="int8 moves the probabilities" if fault == "int8" else f"Self-check '{fault}' failed"
    ):
        asyncio.run(start())
