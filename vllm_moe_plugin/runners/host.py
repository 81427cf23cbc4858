"""This is the plugin's view of a CPU, under its own vLLM platform."""

from .. import settings
from ..ops.backends.base import ANY_COUNT, AnyProfile
from ..ops.backends.cpu import library
from ..ops.backends.triton.cards import INTERPRETER, Profile
from ..plan.platform import Platform, VllmPlatform

TRIAL_TOKENS = (1, 24, 72)


class Host(Platform):
    """This is the platform of a CPU, which runs the C kernels, torch, or Triton's interpreter."""

    backends = ("cpu", "torch", "triton")
    profiles = {"cpu": INTERPRETER}  # noqa: RUF012
    surveyed = (("olmoe", "bf16"), ("olmoe", "mxfp4"), ("olmoe", "Q4_K")), (1, 4, 16)
    patch_groups = ("host",)
    needs = f"{settings.HOST}=1"

    @classmethod
    def stands_for(cls, vllm_platform: VllmPlatform) -> bool:
        return settings.host()

    @classmethod
    def drives(cls, profile: AnyProfile) -> bool:
        return isinstance(profile, Profile) and profile.interpreted

    def choose_backend(self, setting: str) -> str:
        chosen = super().choose_backend(setting)
        if setting == "auto" and chosen == "cpu":
            return library.best_backend()  # torch, if the kernels cannot be built
        return chosen

    def trial_sizes(self, first: int, last: int, most_tokens: int = ANY_COUNT) -> list[int]:
        """Give the token counts at which to check a range. They are few, since Triton is interpreted."""
        inside = [tokens for tokens in TRIAL_TOKENS if first <= tokens <= last]
        return inside or [first]
