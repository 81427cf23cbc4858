"""Causal attention over the paged cache, one request at a time."""

from types import SimpleNamespace
from typing import Any

import torch
from torch.nn.functional import pad, scaled_dot_product_attention
from vllm.v1.attention.backend import AttentionImpl, AttentionMetadataBuilder
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

from .platform import lacks


class PlainAttention(AttentionImpl):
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
        **extras: Any,
    ) -> None:
        self.num_heads, self.head_size, self.num_kv_heads = num_heads, head_size, num_kv_heads
        self.scale, self.window, self.kv_cache_dtype = scale, sliding_window, kv_cache_dtype
        self.sinks = extras.pop("sinks", None)
        features = dict(extras, alibi_slopes=alibi_slopes, logits_soft_cap=logits_soft_cap or None)
        features[f"type {attn_type}"] = None if attn_type == "decoder" else True
        # Refused on first use, so that `vllm-moe check` can still build the model for its MoE layers.
        self.missing = [name for name, value in features.items() if value is not None]

    def do_kv_cache_update(
        self,
        layer: Any,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        """The cache is [pages, KV heads, tokens in a page, key then value]."""
        if kv_cache.numel():
            (token,) = (slot_mapping[: len(key)] >= 0).nonzero(as_tuple=True)
            slot, page_size = slot_mapping[token], kv_cache.shape[2]
            kv_cache[slot // page_size, :, slot % page_size] = torch.cat([key[token], value[token]], 2)

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Any,
        output: torch.Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> torch.Tensor:
        if self.missing:
            raise lacks(f"attention with {', '.join(self.missing)}")
        output.zero_()
        if attn_metadata is None:
            return output
        bounds = attn_metadata.query_start_loc.tolist()
        for request in range(attn_metadata.num_reqs):
            new = slice(bounds[request], bounds[request + 1])
            seen = torch.arange(int(attn_metadata.seq_lens[request]))
            distance = seen[len(seen) - (new.stop - new.start) :, None] - seen
            page_size = kv_cache.shape[2]
            pages = attn_metadata.block_table_tensor[request, seen // page_size].long()
            keys, values = kv_cache[pages, :, seen % page_size].transpose(0, 1).chunk(2, 2)
            visible = (distance >= 0) & (distance < (self.window or len(seen)))
            heads = query[new].transpose(0, 1)
            if self.sinks is not None:  # a sink is one more key, with a fixed score and a value of zero
                keys, values = (pad(each, (0, 0, 0, 1)) for each in (keys, values))
                scores = torch.where(visible, 0.0, -torch.inf).expand(len(heads), -1, -1)
                sinks = self.sinks.float()[:, None, None].expand(-1, len(visible), 1)
                visible = torch.cat([scores, sinks], 2).to(query.dtype)
            mixed = scaled_dot_product_attention(
                heads[None], keys[None], values[None], visible, scale=self.scale, enable_gqa=True
            )
            output[new] = mixed[0].transpose(0, 1)
        return output


class CommonMetadata(AttentionMetadataBuilder):
    def __init__(self, *args: Any) -> None:  # abstract in the base class
        super().__init__(*args)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
        # A copy: chunked attention hangs attributes of its own on what it is given.
        names = ("num_reqs", "query_start_loc", "seq_lens", "block_table_tensor")
        return SimpleNamespace(**{name: getattr(common_attn_metadata, name) for name in names})


class HostAttention(CPUAttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type:
        return PlainAttention

    @staticmethod
    def get_builder_cls() -> type:
        return CommonMetadata

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return []  # any
