from dataclasses import KW_ONLY, dataclass

import torch

from .._checks import FLOAT_DTYPES, check_choice, check_device, check_shape
from .._formats import as_weight
from .._formats.base import Weight, check_table
from .._formats.dense import DenseWeight
from .activation import Activation, make_activation


@dataclass(frozen=True, eq=False)
class Experts:
    """A table of expert MLPs. It refers to the tensors and copies none.

    `gate_up` is `[E, 2I, H]`, gate half first (alternating rows if `interleaved`; `[E, I, H]` unless
    `gated`), and `down` is `[E, H, I]`. `expert_map[id]` is the id's row in these tables, or -1 for an
    expert on another rank. With `weight_on_input`, routing weights scale the expert's input instead
    of its output. docs/api.md lists the activations and their options.
    """

    gate_up: torch.Tensor | Weight
    down: torch.Tensor | Weight
    activation: str = "silu"
    _: KW_ONLY
    gate_up_bias: torch.Tensor | None = None
    down_bias: torch.Tensor | None = None
    expert_map: torch.Tensor | None = None
    weight_on_input: bool = False
    gated: bool = True
    interleaved: bool = False
    limit: float | None = None
    alpha: float | None = None
    up_offset: float | None = None
    up_limit: float | None = None

    def __post_init__(self) -> None:
        up, down = self._up, self._down
        for name, weight in (("gate_up", up), ("down", down)):
            check_table(name, weight.data)
            if isinstance(weight, DenseWeight):
                check_choice(f"the dtype of {name}", weight.data.dtype, FLOAT_DTYPES)
        count, hidden, width = down._shape
        rows = width * 2 if self._activation.gated else width
        if up._shape != (count, rows, hidden):
            raise ValueError(
                f"gate_up ({up._format}) has shape {list(up._shape)}; beside down ({down._format}) of shape "
                f"{list(down._shape)} it must be {[count, rows, hidden]}"
            )
        for name, bias, size in (
            ("gate_up_bias", self.gate_up_bias, rows),
            ("down_bias", self.down_bias, hidden),
        ):
            if bias is not None:
                check_shape(name, bias, (count, size), "one value for each row of each expert")
                check_choice(f"the dtype of {name}", bias.dtype, FLOAT_DTYPES)
        if self.expert_map is not None:
            check_choice("the dtype of expert_map", self.expert_map.dtype, (torch.int32, torch.int64))
            if self.expert_map.dim() != 1 or len(self.expert_map) == 0:
                raise ValueError(f"expert_map has shape {list(self.expert_map.shape)}; expected [experts]")
        check_device(
            up.data.device,
            down=down.data,
            gate_up_bias=self.gate_up_bias,
            down_bias=self.down_bias,
            expert_map=self.expert_map,
        )

    @property
    def _up(self) -> Weight:
        return as_weight(self.gate_up, "gate_up")

    @property
    def _down(self) -> Weight:
        return as_weight(self.down, "down")

    @property
    def _activation(self) -> Activation:
        return make_activation(
            self.activation,
            self.gated,
            self.interleaved,
            limit=self.limit,
            alpha=self.alpha,
            up_offset=self.up_offset,
            up_limit=self.up_limit,
        )

    @property
    def _id_count(self) -> int:
        return self._down._shape[0] if self.expert_map is None else len(self.expert_map)

    def _local(self, ids: torch.Tensor) -> torch.Tensor:
        """Rows of the weight tables, as int64; -1 where a slot contributes nothing."""
        ids = ids.long()
        live = (ids >= 0) & (ids < self._id_count)
        if self.expert_map is not None:
            ids = self.expert_map[ids.clamp(0, self._id_count - 1)].long()
            live = live & (ids >= 0) & (ids < self._down._shape[0])
        return torch.where(live, ids, -1)
