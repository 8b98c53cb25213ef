"""DeepSeek-V3: latent attention, and after a few plain layers, grouped experts beside shared ones."""

from hyper_parallel.models.deepseek_v3.config import DeepseekV3Config
from hyper_parallel.models.deepseek_v3.model import DeepseekV3
from hyper_parallel.models.deepseek_v3.spec import DeepseekV3Spec

__all__ = ["DeepseekV3", "DeepseekV3Config", "DeepseekV3Spec"]
