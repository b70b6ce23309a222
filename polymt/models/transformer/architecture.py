"""How the Transformer's blocks, KV cache and fused search plug into the model."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn

from polymt.models.base import CacheCapacity, ModelDecoder, StackName
from polymt.models.kernels.options import has_kernels
from polymt.models.layers.parts import Linear
from polymt.models.model import Architecture, Model
from polymt.models.transformer.blocks import Block, LanguageModelBlock
from polymt.models.transformer.fused import FusedLinear, FusedStack, PanelLinear, suits_fusing
from polymt.models.transformer.kv_cache import TransformerDecoder
from polymt.models.transformer.prompt_cache import PromptDecoder


class Transformer(Architecture):
    def blocks(self, stack: StackName) -> list[nn.Module]:
        if self.config.is_prompted:
            return [LanguageModelBlock(self.config, self.config.layer_type(n)) for n in range(self.depth(stack))]
        return [Block(self.config, stack) for _ in range(self.depth(stack))]

    def incremental_decoder(
        self, model: Model, capacity: CacheCapacity, predict: Callable[[Tensor], Tensor]
    ) -> ModelDecoder:
        return (PromptDecoder if self.config.is_prompted else TransformerDecoder)(model, capacity, predict)

    def cache_elements(self) -> int:
        return 2 * (self.config.kv_heads or self.config.heads) * self.config.head_width * self.config.decoder_layers

    def prepare_for_search(self, model: Model) -> None:
        is_float32_on_cpu = model.device.type == "cpu" and model.precision == torch.float32
        is_fused = suits_fusing(self.config)
        if not (is_float32_on_cpu and (is_fused or self.config.is_prompted) and has_kernels(model.device)):
            return super().prepare_for_search(model)
        model.head.fast_predictor = FusedLinear(model.head.weight, model.head.bias)
        if not is_fused:
            for path in [path for path, module in model.named_modules() if isinstance(module, Linear)]:
                model.set_submodule(path, PanelLinear(cast(Linear, model.get_submodule(path))))
            return None
        for stack in (model.encoder, model.decoder):
            if stack.blocks:
                stack.fused = FusedStack(model.embedding, stack, self.config)
