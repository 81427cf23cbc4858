"""This is causal attention over vLLM's paged cache: in C for a request's few new tokens, and else in torch.

The cache is `[pages, KV heads, tokens in a page, key then value]`.
"""

import itertools

import torch
from torch.nn.functional import pad, scaled_dot_product_attention
from vllm.v1.attention.backend import (
    AttentionImpl,
    AttentionLayer,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

from ....ops.backends.cpu import step
from .platform import lacks


class RequestsBuilder(AttentionMetadataBuilder):
    """This turns vLLM's description of a batch into the requests that CPU mode's attention reads."""

    def __init__(self, *args: object) -> None:  # abstract in the base class
        super().__init__(*args)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> step.Requests:
        """Give views of the runner's tensors, which a draft model advances in place."""
        batch = common_attn_metadata
        starts = batch.query_start_loc[: batch.num_reqs + 1]
        return step.Requests(starts, batch.seq_lens[: batch.num_reqs], batch.block_table_tensor)


class PlainAttention(AttentionImpl):
    """This computes causal attention on a CPU, with an optional sliding window and sinks."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
        **extras: object,
    ) -> None:
        self.num_heads = num_heads
        self.head_size = head_size
        self.num_kv_heads = num_kv_heads
        self.scale = scale
        self.window = sliding_window
        self.kv_cache_dtype = kv_cache_dtype
        self.sinks = sinks
        # Refused on first use, so that `vllm-moe check` can still build the model for its MoE layers.
        features = dict(extras, alibi_slopes=alibi_slopes, logits_soft_cap=logits_soft_cap or None)
        self.missing = [name for name, value in features.items() if value is not None]
        if attn_type != "decoder":
            self.missing.append(f"type {attn_type}")

    def do_kv_cache_update(
        self,
        layer: AttentionLayer,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        """Store each token's key and value in its slot. Padding has a negative slot."""
        if not kv_cache.numel():
            return
        if step.takes(key, value, slot_mapping, kv_cache):
            step.store_in_cache(key, value, slot_mapping, kv_cache)
            return
        (tokens,) = (slot_mapping[: len(key)] >= 0).nonzero(as_tuple=True)
        slots = slot_mapping[tokens]
        page_size = kv_cache.shape[2]
        kv_cache[slots // page_size, :, slots % page_size] = torch.cat([key[tokens], value[tokens]], 2)

    def forward(
        self,
        layer: AttentionLayer,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: step.Requests | None,
        output: torch.Tensor,
        *args: object,
        **kwargs: object,
    ) -> torch.Tensor:
        """Fill `output` with each request's attention over its cached tokens, and return it."""
        if self.missing:
            raise lacks(f"attention with {', '.join(self.missing)}")
        output.zero_()
        requests = attn_metadata
        if requests is None:
            return output
        in_c = step.takes(query, kv_cache, requests.pages, output)
        if in_c:
            step.attend(requests, query, kv_cache, output, self.scale, self.window, self.sinks)
        most_in_c = step.FEW_TOKENS if in_c else 0
        for number, (start, end) in enumerate(itertools.pairwise(requests.starts.tolist())):
            if end - start > most_in_c:
                length = int(requests.lengths[number])
                output[start:end] = self._attend(query[start:end], kv_cache, requests.pages[number], length)
        return output

    def _attend(
        self, query: torch.Tensor, cache: torch.Tensor, pages: torch.Tensor, length: int
    ) -> torch.Tensor:
        """Attend in torch, for the last tokens of one request. The query is `[tokens, heads, size]`."""
        tokens, heads, _ = query.shape
        page_size = cache.shape[2]
        seen = torch.arange(length)
        entries = cache[pages[seen // page_size].long(), :, seen % page_size].transpose(0, 1)
        distance = seen[length - tokens :, None] - seen
        mask = (distance >= 0) & (distance < (self.window or length))
        if self.sinks is not None:  # a sink is one more key, with a fixed score and a value of zero
            entries = pad(entries, (0, 0, 0, 1))
            scores = torch.where(mask, 0.0, -torch.inf).expand(heads, -1, -1)
            sinks = self.sinks.float()[:, None, None].expand(-1, tokens, 1)
            mask = torch.cat([scores, sinks], 2).to(query.dtype)
        keys, values = entries[None].chunk(2, 3)
        queries = query.transpose(0, 1)[None]
        mixed = scaled_dot_product_attention(queries, keys, values, mask, scale=self.scale, enable_gqa=True)
        return mixed[0].transpose(0, 1)


class HostAttention(CPUAttentionBackend):
    """This is the attention back end that CPU mode gives to vLLM."""

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type:
        return PlainAttention

    @staticmethod
    def get_builder_cls() -> type:
        return RequestsBuilder

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return []  # any
