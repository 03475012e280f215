"""The engine's view of a model in a real shape, without its files."""

import functools
from unittest import mock

from fev4b_vllm.backbone.shape import Shape
from fev4b_vllm.engine.child.kinds import Decision
from tests.support.backbone import empty_backbone
from tests.support.package import FULL_WIDTH, text_config


@functools.cache
def _fev(ranks, int8):
    return empty_backbone(FULL_WIDTH, 32, ranks=ranks, int8=int8)


def full_size_kind(settings, device):
    with mock.patch.object(Decision, "_without_values", lambda self: _fev(self._ranks, self._int8)):
        return Decision(None, None, Shape.of(text_config(FULL_WIDTH, 32)), settings, device)
