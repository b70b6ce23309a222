"""The model: an embedding, an encoder, a decoder and a head. An architecture supplies the stacks' blocks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import regex
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from polymt.core.config.training import Lora
from polymt.core.devices import upload
from polymt.core.ragged import Ragged
from polymt.core.registry import ARCHITECTURES, MODALITY_ENCODERS
from polymt.models.base import CacheCapacity, ModelDecoder, StackName
from polymt.models.batch import PackedBatch, Tokens, pack_sources
from polymt.models.config import ModelConfig
from polymt.models.head import Head, Loss, capped
from polymt.models.io.tensors import in_bf16_if_exact
from polymt.models.kernels.options import REFERENCE, KernelOptions
from polymt.models.layers.attention import AttentionPlan, BlockInputs
from polymt.models.layers.dropout import long_mask
from polymt.models.layers.norms import norm_of
from polymt.models.layers.parts import Embedding, Linear, LoraLinear, Positions

WeightSource = Callable[[str], Tensor]  # a parameter's value, from its stored name

# From a parameter's path to its name in files, which also seeds its first values. Each rule is applied in turn.
_IN_A_BLOCK = r"(?<=coder_\d+\.)"
_STORED_NAMES = {
    r"\.base\.": ".",  # within LoRA
    r"^(encoder|decoder)\.(blocks\.)?": r"\1_",
    r"^head\.task_heads": "predictions",
    r"^head": "output",
    r"^modality_encoders\.": "",
    rf"{_IN_A_BLOCK}self_attention\.query_key_value": "self_qkv",
    rf"{_IN_A_BLOCK}self_attention\.position_bias": "distances",
    rf"{_IN_A_BLOCK}cross_attention\.query": "cross_q",
    rf"{_IN_A_BLOCK}cross_attention\.key_value": "cross_kv",
    rf"{_IN_A_BLOCK}(self|cross)_attention\.": r"\1_",
    rf"{_IN_A_BLOCK}feed_forward\.up_proj": "feed_in",
    rf"{_IN_A_BLOCK}feed_forward\.down_proj": "feed_out",
    rf"{_IN_A_BLOCK}feed_forward\.": "feed_",
    r"\.up_proj\.": ".widen.",  # in a modality's encoder
    r"\.down_proj\.": ".narrow.",
}


class Model(nn.Module):
    """Parameters are uninitialised until `load`."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config, self.precision, self.kernel_options = config, torch.float32, REFERENCE
        self.architecture: Architecture = ARCHITECTURES[config.architecture](config)
        self.embedding = Embedding(config)  # first, so that a weight which the head shares is named after it
        self.modality_encoders = nn.ModuleDict(
            {name: MODALITY_ENCODERS[name](config) for name in MODALITY_ENCODERS if name in config.modalities}
        )
        self.encoder, self.decoder = Stack(self.architecture, "encoder"), Stack(self.architecture, "decoder")
        self.head = Head(config, self.embedding)

    def forward(self, batch: PackedBatch) -> Loss:
        """The batch must have come through `to_device`."""
        attention = AttentionPlan(batch, self.config, self.kernel_options)
        memory = hidden = auxiliary = None
        if self.config.encoder_layers:
            memory, auxiliary = self._encode(batch, attention)
        if self.config.decoder_layers:
            x = self.embed(self.decoder, batch.decoder_rows, batch)
            hidden = self.decoder(x, attention.for_decoder._replace(memory=memory))
        return self.head(hidden, memory, auxiliary, batch)

    def _encode(self, batch: PackedBatch, attention: AttentionPlan) -> tuple[Tensor, Tensor | None]:
        x, auxiliary = self.embed(self.encoder, batch.source, batch), None
        for modality in self.modality_encoders:
            x, auxiliary = self.add_modality(modality, x, auxiliary, batch)
        return self.encoder(x, attention.for_encoder), auxiliary

    def embed(self, stack: "Stack", tokens: Tokens[Tensor], batch: PackedBatch) -> Tensor:
        x = self.embedding(tokens.ids)
        if stack.positions is None:
            return x
        return stack.positions(x, tokens.positions, batch.dropout.get(f"{stack.name}_positions"))

    def add_modality(
        self, modality: str, x: Tensor, auxiliary: Tensor | None, batch: PackedBatch
    ) -> tuple[Tensor, Tensor | None]:
        """Its encoder fills its placeholder positions, and may add rows for an auxiliary head.

        It runs even on nothing, because the engines agree only if every parameter gets a gradient.
        """
        placed, encoder = batch.attached(modality), self.modality_encoders[modality]
        vectors, for_heads = encoder([item.attachment for item in placed], x.device, batch.dropout.get(modality))
        rows = np.concatenate([np.zeros(0, np.int64), *(item.rows for item in placed)])
        x = x.index_copy(0, upload(rows, x.device), vectors[: len(rows)])
        return x, auxiliary if for_heads is None else for_heads

    def to_device(self, batch: PackedBatch, buffer: Tensor | None = None) -> PackedBatch:
        """`buffer` is where the batch already lies on the device, if it does."""
        buffer, mask = upload(batch.on_host, self.device) if buffer is None else buffer, None
        if batch.dropout_rate:
            mask = long_mask(batch.dropout_rate, buffer.device, self.precision).covering(batch.rows * self.config.width)
        return replace(batch, on_device=buffer, dropout_mask=mask)

    def encode(self, sources: Ragged) -> Tensor:
        """[tokens and padding, width]. Sources of ascending length pad least."""
        batch = self.to_device(pack_sources(sources))
        return self._encode(batch, AttentionPlan(batch, self.config, self.kernel_options))[0]

    def start_decoding(self, capacity: CacheCapacity, shortlist: Tensor | None = None) -> ModelDecoder:
        """With `shortlist`, the decoder scores only those ids, in their order."""
        predict = self.head.predictor(shortlist)
        if cap := self.config.logit_cap:
            return self.architecture.incremental_decoder(self, capacity, lambda hidden: capped(predict(hidden), cap))
        return self.architecture.incremental_decoder(self, capacity, predict)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def slot_bytes(self) -> int:
        """What the KV cache keeps for each position of a hypothesis, or of a source."""
        return self.architecture.cache_elements() * self.precision.itemsize

    def linears(self) -> list[Linear]:
        return [module for module in self.modules() if isinstance(module, Linear)]

    def vocabulary_weights(self) -> list[nn.Parameter]:
        """The weights that have a row for each piece."""
        return [module.weight for module in self.children() if isinstance(module, Embedding | Head)]

    def configure(self, kernel_options: KernelOptions, precision: torch.dtype) -> None:
        """`precision` is that of the matmuls."""
        self.kernel_options, self.precision = kernel_options, precision
        for module in self.modules():
            if isinstance(module, Linear | Embedding | Head):
                module.precision = precision
            if hasattr(module, "kernel_options"):
                module.kernel_options = kernel_options  # type: ignore[assignment]
        # Compiled blocks widen their input as they read it. Separate operators would need a pass for that.
        is_half = kernel_options.compiled and precision == torch.bfloat16
        self.encoder.residual_dtype = self.decoder.residual_dtype = torch.bfloat16 if is_half else torch.float32

    def weights(self) -> dict[str, nn.Parameter]:
        """By stored name."""
        return {stored_name(path): parameter for path, parameter in self.named_parameters()}

    @torch.no_grad()
    def load(self, source: WeightSource) -> None:
        for name, parameter in self.weights().items():
            parameter.copy_(source(name))

    @torch.no_grad()
    def load_for_lora(
        self, source: WeightSource, device: torch.device, precision: torch.dtype, trained: Collection[str]
    ) -> None:
        """Frozen matrices are kept in bf16 if that changes no result: they were stored in it, or are used in it."""
        matrices = set(map(id, [*self.vocabulary_weights(), *(module.weight for module in self.linears())]))
        loaded = {}
        for name, parameter in self.weights().items():
            value = source(name)
            if id(parameter) in matrices and name not in trained:
                value = value.bfloat16() if precision == torch.bfloat16 else in_bf16_if_exact(value)
            loaded[id(parameter)] = nn.Parameter(value.to(device, copy=True), parameter.requires_grad)
        self._replace_weights(loaded, device)

    def _replace_weights(self, loaded: dict[int, nn.Parameter], device: torch.device) -> None:
        """`loaded` is by the old weights' ids, so that those which were tied stay so. The buffers follow them."""
        for module in self.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                setattr(module, name, loaded[id(weight)])
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer.to(device))

    def load_for_search(self, source: WeightSource, device: torch.device, precision: torch.dtype) -> None:
        """Each weight is cast before it goes to the device, which so never holds the whole model in float32."""
        self.configure(self.kernel_options, precision)
        operands = [operand for module in self.linears() for operand in module.operands]
        in_matmuls, loaded = set(map(id, [*self.vocabulary_weights(), *operands])), {}
        for name, weight in self.weights().items():
            dtype = precision if id(weight) in in_matmuls else torch.float32
            loaded[id(weight)] = nn.Parameter(source(name).to(dtype).to(device, copy=True), requires_grad=False)
        self._replace_weights(loaded, device)
        loaded.clear()  # so that a weight which is replaced below is freed
        self.head.weight_copy = self.head.cast_weight()
        self.head.weight.data = self.head.weight_copy[: self.config.vocab_size]
        self.architecture.prepare_for_search(self)


class Stack(nn.Module):
    """The encoder or the decoder. In a model that lacks it, it is empty."""

    def __init__(self, architecture: "Architecture", name: StackName) -> None:
        super().__init__()
        blocks, config = architecture.blocks(name), architecture.config
        has_positions = bool(blocks) and architecture.has_positions_and_final_norm
        self.name = name
        self.positions = Positions(config) if has_positions else None
        self.blocks = nn.ModuleList(blocks)
        self.final = FinalNorm(config, name) if has_positions else nn.Identity()
        self.residual_dtype = torch.float32
        self.recomputes = False  # activation checkpointing: the backward pass runs each block again
        self.fused: Any = None  # the whole stack in C, which a narrow Transformer has for search

    def forward(self, x: Tensor, inputs: BlockInputs) -> Tensor:
        x, inputs = self.in_residual_dtype(x, inputs)
        for number in range(len(self.blocks)):
            x = self.run_block(number, x, inputs)
        return self.final(x.float())

    def in_residual_dtype(self, x: Tensor, inputs: BlockInputs) -> tuple[Tensor, BlockInputs]:
        if inputs.memory is not None:
            inputs = inputs._replace(memory=inputs.memory.to(self.residual_dtype))
        return x.to(self.residual_dtype), inputs

    def run_block(self, number: int, x: Tensor, inputs: BlockInputs) -> Tensor:
        assert inputs.batch
        block, dropout = self.blocks[number], inputs.batch.dropout.get(f"{self.name}_{number}")
        if self.recomputes and torch.is_grad_enabled():
            return checkpoint(block, x, inputs, dropout, use_reentrant=False, preserve_rng_state=False)
        return block(x, inputs, dropout)


class FinalNorm(nn.Module):
    def __init__(self, config: ModelConfig, stack: str) -> None:
        super().__init__()
        self.norm = norm_of(config) if config.norm != "post" else nn.Identity()
        self.scale = config.width**-0.5 if config.scale_output and stack == "decoder" else None

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x) if self.scale is None else self.norm(x) * self.scale


class Architecture(ABC):
    """A kind of model. A new one is a subclass, and a line in `core/registry.py`."""

    has_positions_and_final_norm = True  # in each stack

    def __init__(self, config: ModelConfig) -> None:
        self.config = config

    def depth(self, stack: StackName) -> int:
        return self.config.encoder_layers if stack == "encoder" else self.config.decoder_layers

    @abstractmethod
    def blocks(self, stack: StackName) -> list[nn.Module]:
        """Each is called as `block(x, inputs, dropout)`, and has a `LayerCost` as its `cost`."""

    @abstractmethod
    def incremental_decoder(
        self, model: Model, capacity: CacheCapacity, predict: Callable[[Tensor], Tensor]
    ) -> ModelDecoder:
        """`predict` turns the decoder's last vectors into logits."""

    def cache_elements(self) -> int:
        """What that decoder keeps for each position of a hypothesis, or of a source."""
        return 2 * self.config.width

    def prepare_for_search(self, model: Model) -> None:
        model.head.pack_for_search()


def build_model(config: ModelConfig, lora: Lora | None = None) -> Model:
    """With `lora`, every linear layer of the encoder and the decoder is wrapped."""
    model = Model(config)
    for path, module in list(model.named_modules()):
        if lora and isinstance(module, Linear) and path.startswith(("encoder.", "decoder.")):
            model.set_submodule(path, LoraLinear(module, lora.rank, lora.scale))
    return model


@cache
def stored_name(path: str) -> str:
    for pattern, replacement in _STORED_NAMES.items():
        path = regex.sub(pattern, replacement, path)
    return path


def layers_with_dropout(config: ModelConfig) -> list[str]:
    """The names that seed their masks."""
    depths = {"encoder": config.encoder_layers, "decoder": config.decoder_layers}
    in_stacks = [
        f"{stack}_{layer}" for stack, depth in depths.items() if depth for layer in ("positions", *range(depth))
    ]
    return [*config.modalities, *in_stacks]
