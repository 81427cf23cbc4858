"""Plain records of a layer. They know no back end."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch

from .checks import (
    DTYPE_NAMES,
    FLOAT_DTYPES,
    MAX_EXPERTS,
    MAX_TOP_K,
    check_choice,
    check_device,
    check_optional_tensors,
    check_shape,
    constant,
)
from .formats import Format, Weight, as_weight, format_named

SCORINGS = ("softmax", "sigmoid", "sqrtsoftplus")
RENORMALIZING_FLOOR = 1e-20  # the models add this to the sum that they divide by


@dataclass(frozen=True)
class Routing:
    """A routing says how logits become `top_k` experts and their weights.

    With groups, experts are chosen from the best `top_groups` of `num_groups` equal, contiguous
    groups. `scale` multiplies the weights after any renormalising.
    """

    top_k: int
    scoring: str = "softmax"
    renormalize: bool = True
    num_groups: int = 1
    top_groups: int = 1
    scale: float = 1.0

    def __post_init__(self) -> None:
        check_choice("scoring", self.scoring, SCORINGS)
        _check_count("top_k", self.top_k, MAX_TOP_K)
        _check_count("num_groups", self.num_groups, MAX_EXPERTS)
        _check_count("top_groups", self.top_groups, self.num_groups)
        if not math.isfinite(constant(self.scale)):
            raise ValueError(f"scale is {self.scale}; use a finite number")


class SharedSlots(NamedTuple):
    """This describes shared experts that follow the routed ones in the same table.

    Each takes a slot after a token's choices.
    """

    experts: int
    # Their routing weight. With None, each has a logit after the routed experts', and weighs its sigmoid.
    weight: float | None = 1.0
    rank: int = 0
    ranks: int = 1  # each holds the shared experts whole, so they take the tokens in turn

    @property
    def logits(self) -> int:
        """Return how many of a token's logits belong to the shared experts."""
        return self.experts if self.weight is None else 0


def _check_count(name: str, value: int, most: int) -> None:
    if not isinstance(value, int) or not 1 <= value <= most:
        raise ValueError(f"{name} is {value!r}; use an integer from 1 to {most}")


def check_expert_count(routing: Routing, experts: int) -> None:
    """Raise ValueError unless this routing can choose from that many experts."""
    _check_count("the number of experts", experts, MAX_EXPERTS)
    if experts % routing.num_groups:
        raise ValueError(
            f"num_groups is {routing.num_groups}, which does not divide {experts} experts; use a divisor"
        )
    eligible = experts // routing.num_groups * routing.top_groups
    if routing.top_k > eligible:
        raise ValueError(
            f"top_k is {routing.top_k}, but only {eligible} of {experts} experts can be chosen; "
            "lower top_k or raise top_groups"
        )


# The options that each activation takes, with their defaults.
ACTIVATION_OPTIONS: dict[str, dict[str, float | None]] = {
    "silu": {"limit": None},
    "gelu": {},
    "gelu_tanh": {},
    "relu2": {},
    "swigluoai": {"limit": 7.0, "alpha": 1.702, "up_offset": 1.0},
    "swiglustep": {"limit": 7.0},
    "situ": {"limit": 1.0, "up_limit": None},
}
UNGATED_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu2")


class Activation(NamedTuple):
    """This is an activation function with all its options, as `make_activation` fills them in."""

    name: str
    gated: bool
    interleaved: bool
    limit: float | None = None
    alpha: float | None = None
    up_offset: float | None = None
    up_limit: float | None = None

    def keywords(self) -> dict[str, Any]:
        """Return the fields as the keywords that `Experts` takes."""
        keywords = self._asdict()
        return {"activation": keywords.pop("name"), **keywords}


def make_activation(name: str, gated: bool, interleaved: bool, **given: float | None) -> Activation:
    """Check the options and fill in the defaults."""
    check_choice("activation", name, ACTIVATION_OPTIONS)
    if not gated:
        check_choice("the activation of ungated experts", name, UNGATED_ACTIVATIONS)
        if interleaved:
            raise ValueError("interleaved is True, but ungated experts have no halves; leave it False")
    options = dict(ACTIVATION_OPTIONS[name]) if gated else {}
    for option, value in given.items():
        if value is None:
            continue
        value = constant(value)
        if option not in options:
            described = name if gated else f"ungated {name}"
            taken = ", ".join(options) or "no options"
            raise ValueError(f"{option} is {value}, but {described} takes {taken}; leave it out")
        if not math.isfinite(value) or (value <= 0 and option != "up_offset"):
            raise ValueError(f"{option} is {value}; use a finite number above zero")
        options[option] = float(value)
    return Activation(name, gated, interleaved, **options)


@dataclass(frozen=True, eq=False)
class Experts:
    """This is a table of expert MLPs. It refers to the tensors and copies none.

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

    if TYPE_CHECKING:  # worked out on construction, and not fields
        matrices: ClassVar[tuple[Weight, Weight]]
        nonlinearity: ClassVar[Activation]

    def __post_init__(self) -> None:
        up = as_weight(self.gate_up, "gate_up")
        down = as_weight(self.down, "down")
        check_optional_tensors(
            gate_up_bias=self.gate_up_bias, down_bias=self.down_bias, expert_map=self.expert_map
        )
        options = dict(limit=self.limit, alpha=self.alpha, up_offset=self.up_offset, up_limit=self.up_limit)
        nonlinearity = make_activation(self.activation, self.gated, self.interleaved, **options)
        object.__setattr__(self, "matrices", (up, down))
        object.__setattr__(self, "nonlinearity", nonlinearity)
        self._check_shapes(up, down)
        check_device(
            up.data.device,
            down=down.data,
            gate_up_bias=self.gate_up_bias,
            down_bias=self.down_bias,
            expert_map=self.expert_map,
        )

    def _check_shapes(self, up: Weight, down: Weight) -> None:
        count, hidden, width = down.shape
        rows = width * 2 if self.gated else width
        if up.shape != (count, rows, hidden):
            raise ValueError(
                f"gate_up ({up.format.name}) has shape {list(up.shape)}; beside down ({down.format.name}) "
                f"of shape {list(down.shape)} it must be {[count, rows, hidden]}"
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

    @property
    def id_count(self) -> int:
        """Return how many experts a router chooses from, including those on other ranks."""
        return self.matrices[1].shape[0] if self.expert_map is None else len(self.expert_map)

    @property
    def tensors(self) -> list[torch.Tensor]:
        """List every tensor that the layer reads."""
        others = self.gate_up_bias, self.down_bias, self.expert_map
        stored = [tensor for weight in self.matrices for tensor in weight.tensors.values()]
        return stored + [tensor for tensor in others if tensor is not None]

    def check_ids(self, ids: torch.Tensor) -> None:
        """Raise ValueError for an id out of range. Ids on an accelerator are not checked.

        Reading them would stall the device.
        """
        if ids.is_cpu and ids.numel():
            _check_range("ids", ids, self.id_count)
            if self.expert_map is not None:
                _check_range("expert_map", self.expert_map, self.matrices[1].shape[0])

    def local(self, ids: torch.Tensor) -> torch.Tensor:
        """Map ids to rows of the weight tables, as int64, or to -1 for a slot that adds nothing."""
        return local_rows(ids, self.expert_map, self.matrices[1].shape[0])


def _check_range(name: str, ids: torch.Tensor, count: int) -> None:
    for value in map(int, ids.aminmax()):
        if not -1 <= value < count:
            raise ValueError(f"{name} holds {value}; use 0 to {count - 1}, or -1 for no expert")


def local_rows(ids: torch.Tensor, expert_map: torch.Tensor | None, count: int) -> torch.Tensor:
    """Do what `Experts.local` does, for tables of `count` experts."""
    ids = ids.long()
    if expert_map is not None:
        known = (ids >= 0) & (ids < len(expert_map))
        ids = torch.where(known, expert_map[ids.clamp(0, len(expert_map) - 1)].long(), -1)
    return torch.where((ids >= 0) & (ids < count), ids, -1)


class Gemm(NamedTuple):
    """This is the format and size of one of an expert's two matrices."""

    format: Format
    outputs: int  # weight rows
    depth: int  # weight columns, over which the product sums


@dataclass(frozen=True)
class Shape:
    """A shape holds a layer's sizes and formats, without its tensors. Tuning files store its fields."""

    experts: int  # on this rank
    hidden: int
    width: int  # an expert's intermediate size
    top_k: int
    dtype: str = "bf16"  # of the activations
    up_format: str = "bf16"
    down_format: str = "bf16"
    gated: bool = True
    ranks: int = 1  # over which the experts are spread
    fp8_encoding: str = ""  # the dtype's name, if both matrices are in the same FP8
    total: int = 0  # experts on all ranks, where the ranks' shares are uneven

    @classmethod
    def of(cls, experts: Experts, top_k: int, dtype: torch.dtype) -> "Shape":
        """Read the shape of `experts`, for activations in `dtype`."""
        up, down = experts.matrices
        count, hidden, width = down.shape
        ranks = max(1, round(experts.id_count / count))
        both_in_fp8 = up.format.is_fp8 and up.data.dtype == down.data.dtype
        shares_are_even = experts.id_count == count * ranks
        return cls(
            experts=count,
            hidden=hidden,
            width=width,
            top_k=top_k,
            dtype=DTYPE_NAMES[dtype],
            up_format=up.format.name,
            down_format=down.format.name,
            gated=experts.gated,
            ranks=ranks,
            fp8_encoding=str(up.data.dtype) if both_in_fp8 else "",
            total=0 if shares_are_even else experts.id_count,
        )

    @property
    def id_count(self) -> int:
        """Return the number of experts on all ranks."""
        return self.total or self.experts * self.ranks

    @property
    def up(self) -> Gemm:
        return Gemm(format_named(self.up_format), self.width * (2 if self.gated else 1), self.hidden)

    @property
    def down(self) -> Gemm:
        return Gemm(format_named(self.down_format), self.hidden, self.width)

    @property
    def formats(self) -> str:
        """Name the matrices' format for a user, or both formats if they differ."""
        if self.up_format == self.down_format:
            return self.up_format
        return f"{self.up_format}/{self.down_format}"

    @property
    def expert_values(self) -> int:
        return sum(gemm.outputs * gemm.depth for gemm in (self.up, self.down))

    @property
    def expert_bytes(self) -> float:
        return sum(gemm.outputs * gemm.depth * gemm.format.value_bytes for gemm in (self.up, self.down))

    def experts_hit(self, tokens: int) -> float:
        """Return how many of this rank's experts a batch should need, under even routing."""
        chance = min(1.0, self.top_k / self.id_count)
        return max(1.0, self.experts * (1 - (1 - chance) ** tokens))

    def slots_per_expert(self, tokens: int) -> float:
        """Return how many tokens each expert gets, under even routing."""
        return tokens * self.top_k / self.id_count


@dataclass(frozen=True)
class Work:
    """This is all that a back end may know of the experts when it chooses a kernel."""

    shape: Shape
    activation: Activation
    expert_bias: bool = False
    weight_on_input: bool = False
    static_scales: bool = False
    distinct: bool = False  # a token never names an expert twice, and -1 stands only for another rank's
    converted: str = ""  # "static" or "dynamic", by its scales, where a quantiser's own op holds the experts

    @classmethod
    def of(cls, experts: Experts, top_k: int, dtype: torch.dtype, distinct: bool = False) -> "Work":
        """Describe `experts`, for activations in `dtype`."""
        return cls(
            shape=Shape.of(experts, top_k, dtype),
            activation=experts.nonlinearity,
            expert_bias=experts.gate_up_bias is not None or experts.down_bias is not None,
            weight_on_input=experts.weight_on_input,
            static_scales=all(weight.static_scale is not None for weight in experts.matrices),
            distinct=distinct,
        )
