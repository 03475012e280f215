"""vLLM's worker, with a cache that is large enough for whatever layers a chat model has."""

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_utils import _max_memory_usage_bytes_from_groups, _pool_bytes_per_block, get_kv_cache_groups
from vllm.v1.kv_cache_interface import KVCacheSpec

from fev4b_vllm.vllm_plugin.device_worker import Worker

_SHORT_PROMPTS = 3


class ChatWorker(Worker):
    def determine_available_memory(self) -> int:
        # The size from the model's config misses the layers that vLLM pads its groups with, and recurrent states.
        least = _least_cache_bytes(self.vllm_config, self.get_kv_cache_spec())
        self.cache_config.kv_cache_memory_bytes = max(self.cache_config.kv_cache_memory_bytes, least)
        available: int = super().determine_available_memory()
        return available


def _least_cache_bytes(config: VllmConfig, layers: dict[str, KVCacheSpec]) -> int:
    """The longest prompt, a few short ones beside it, and the block that vLLM holds back."""
    groups = get_kv_cache_groups(config, layers)
    longest: int = _max_memory_usage_bytes_from_groups(config, groups)
    block: int = _pool_bytes_per_block(config, groups)
    return longest + (_SHORT_PROMPTS * len(groups) + 1) * block
