"""The engine's view of a model in a real shape, without its files."""

import functools
from types import SimpleNamespace
from unittest import mock

from fev4b_vllm.engine.child.families import DecisionFamily
from fev4b_vllm.prompt_formats import DECISION_FORMATS
from tests.support.backbone import backbone_config, empty_backbone
from tests.support.package import FULL_WIDTH, text_config


@functools.cache
def _fev(tp_size, int8):
    return empty_backbone(FULL_WIDTH, 32, tp_size=tp_size, int8=int8)


def full_size_family(settings, device):
    with mock.patch.object(DecisionFamily, "_without_values", lambda self: _fev(self._tp_size, self._int8)):
        config = backbone_config(text_config(FULL_WIDTH, 32))
        return DecisionFamily(SimpleNamespace(config=config, prompt_format=DECISION_FORMATS[0]), settings, device)
