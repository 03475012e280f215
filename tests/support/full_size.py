"""The engine's view of a model in a real shape, without its files."""

import functools
from unittest import mock

from fev4b_vllm.backbone.config import BackboneConfig
from fev4b_vllm.engine.child.families import DecisionFamily
from tests.support.backbone import empty_backbone
from tests.support.package import FULL_WIDTH, text_config


@functools.cache
def _fev(tp_size, int8):
    return empty_backbone(FULL_WIDTH, 32, tp_size=tp_size, int8=int8)


def full_size_family(settings, device):
    with mock.patch.object(DecisionFamily, "_without_values", lambda self: _fev(self._tp_size, self._int8)):
        return DecisionFamily(None, None, BackboneConfig.of(text_config(FULL_WIDTH, 32)), settings, device)
