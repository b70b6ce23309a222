"""A model is a flat list of named layers. One engine runs it whole, and another cuts it into a pipeline's parts."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from polymt.devices import upload
from polymt.kernels.int8 import Int8Linear
from polymt.kernels.matmul import packed_product
from polymt.kernels.tuning import PLAIN, Tuning, has_kernels, prepare_compiler
from polymt.model.architectures import ARCHITECTURES
from polymt.model.dropout import Dropout
from polymt.model.front_ends import with_front_ends
from polymt.model.heads import Loss, Output, Predictions
from polymt.model.inputs import Inputs
from polymt.model.parts import EMBEDDING, Embedding, Linear
from polymt.model.seams import Flow, Layer, ModelStepper, Pass, Room
from polymt.model.shape import Shape
from polymt.model.transformer.fused import FusedLinear, FusedStack, suits_fusing
from polymt.ragged import Ragged
from polymt.stream.packing import Packed, pack_sources

WeightSource = Callable[[str], Tensor]  # a parameter's value, from its stored name


def _predict(heads: Predictions, flow: Flow, run: Pass, _: Dropout | None) -> Flow:
    return heads(flow, run)


def _pass_on(_: nn.Module, flow: Flow, run: Pass, dropout: Dropout | None) -> Flow:
    return flow


def layers_of(shape: Shape) -> list[Layer]:
    """The last stands for `Output`: it has that cost, and brings the embedding to a pipeline's last part."""
    name, build = (EMBEDDING, partial(Embedding, shape)) if shape.tied else ("before_output", nn.Identity)
    return [
        *with_front_ends(ARCHITECTURES[shape.architecture].layers(shape), shape),
        Layer("predictions", partial(Predictions, shape), _predict, kept_floats=shape.width),
        Layer(name, build, _pass_on, cost=shape.width * shape.vocab_size, is_output=True),
    ]


def flops_per_token(shape: Shape) -> int:
    """Forward and backward, for a source as long as its target. Attention's own products are left out."""
    return 6 * sum(layer.cost for layer in layers_of(shape))


class Model(nn.Module):
    """Some consecutive layers, or all of them. Parameters are uninitialised until `load`."""

    embedding: Embedding
    output: Output  # only where `ends_in_loss`

    def __init__(self, shape: Shape, layers: Sequence[Layer] | None = None) -> None:
        super().__init__()
        self.shape, self.layers = shape, layers or layers_of(shape)
        self.precision, self.tuning = torch.float32, PLAIN
        self._casts: list[tuple[Tensor, Tensor]] = []  # a copy, and its weight
        self.fused: dict[str, FusedStack] = {}  # by stack
        for layer in self.layers:
            if not hasattr(self, layer.name):
                self.add_module(layer.name, layer.build())
        self.ends_in_loss = self.layers[-1].is_output
        if self.ends_in_loss:
            self.output = Output(self.embedding if shape.tied else None, shape)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def slot_bytes(self) -> int:
        """What a stepper keeps for each position of a hypothesis, or of a source."""
        return ARCHITECTURES[self.shape.architecture].cache_numbers(self.shape) * self.precision.itemsize

    def stored_name(self, name: str) -> str:
        """What files, checkpoints and seeds call the parameter at this path."""
        layer, *path, kind = name.split(".")
        stored: Mapping[str, str] = next((each.stored_names for each in self.layers if each.name == layer), {})
        inner = ".".join(path)
        return ".".join(filter(None, [layer, stored.get(inner, inner), kind]))

    def weights(self) -> dict[str, nn.Parameter]:
        """By stored name."""
        return {self.stored_name(name): parameter for name, parameter in self.named_parameters()}

    @torch.no_grad()
    def load(self, source: WeightSource) -> None:
        for name, parameter in self.weights().items():
            parameter.copy_(source(name))

    def _linears(self) -> list[Linear]:
        return [module for module in self.modules() if isinstance(module, Linear)]

    def _tables(self) -> list[nn.Parameter]:
        return [module.weight for module in self.children() if isinstance(module, Embedding | Output)]

    def tune(self, tuning: Tuning, precision: torch.dtype) -> None:
        self.tuning, self.precision = tuning, precision
        for module in self.modules():
            if isinstance(module, Linear | Embedding):
                module.precision = precision
        if self.ends_in_loss:
            self.output.tuning, self.output.precision = tuning, precision

    def used_in_bf16(self) -> list[nn.Parameter]:
        """The weights that give the same results if they are rounded to it beforehand."""
        if self.precision != torch.bfloat16:
            return []
        matrices = [module.weight for module in self._linears()]
        return matrices if self.shape.ctc_head else matrices + self._tables()  # CTC scores the vocabulary in float32

    def compile_blocks(self) -> None:
        """A branch sees only rows, so one compilation serves every branch of its kind, and every batch.

        Given a whole block, Inductor keeps copies in float32 between its kernels, and moves a sixth more bytes.
        """
        prepare_compiler()
        for copy, _ in self._casts:
            torch._dynamo.mark_static(copy)
        for layer in self.layers:
            if layer.is_block:
                for branch in self.get_submodule(layer.name).children():
                    branch.compile(fullgraph=True, dynamic=True)

    def keep_cast_copies(self) -> None:
        """So that weights are cast once a step, by `refresh_cast_copies`. They must be whole and on their device."""
        if self.precision == torch.float32:
            return
        for module in self._linears():
            module.copies = tuple(operand.detach().to(self.precision) for operand in module.operands)
            self._casts += zip(module.copies, module.operands, strict=True)
        if self.ends_in_loss:
            self.output.copy = self.output.cast_weight()
            self._casts.append((self.output.copy[: self.shape.vocab_size], self.output.weight))
        self._casts = [(copy, weight) for copy, weight in self._casts if weight.requires_grad]

    @torch.no_grad()
    def refresh_cast_copies(self) -> None:
        if self._casts:
            torch._foreach_copy_([copy for copy, _ in self._casts], [weight for _, weight in self._casts])

    def load_for_search(self, source: WeightSource, device: torch.device, precision: torch.dtype) -> None:
        """Each weight is cast before it goes to the device, which so never holds the whole model in float32."""
        self.tune(self.tuning, precision)
        in_products = {
            id(each) for each in (*self._tables(), *(x for module in self._linears() for x in module.operands))
        }
        loaded = {}
        for name, weight in self.weights().items():
            dtype = precision if id(weight) in in_products else torch.float32
            loaded[id(weight)] = nn.Parameter(source(name).to(dtype).to(device, copy=True), requires_grad=False)
        for module in self.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                setattr(module, name, loaded[id(weight)])
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer.to(device))
        self.output.copy = self.output.cast_weight()
        self.output.weight.data = self.output.copy[: self.shape.vocab_size]
        if device.type == "cpu" and precision == torch.float32 and suits_fusing(self.shape) and has_kernels(device):
            self._fuse()
        else:
            self.output.packed = packed_product(self.output.copy)

    def _fuse(self) -> None:
        self.output.fused = FusedLinear(self.output.weight, self.output.bias)
        for stack in ("encoder", "decoder"):
            if modules := [self.get_submodule(layer.name) for layer in self.layers if layer.stack == stack]:
                self.fused[stack] = FusedStack(modules, self.shape)

    def quantized(self) -> "Model":
        """A copy for search on CPUs, which multiplies in int8 and shares its other weights with this one."""
        shared = {id(tensor): tensor for tensor in (*self.parameters(), self.output.copy)}
        copy = deepcopy(self, shared | {id(self.fused): {}})
        for name, module in list(copy.named_modules()):
            if isinstance(module, Linear):
                copy.set_submodule(name, Int8Linear(module.weight, module.bias))
        copy.output.int8, copy.output.fused = True, None
        return copy

    def inputs(self, packed: Packed, numbers: Tensor | None = None) -> Inputs:
        """`numbers` is where the batch already lies on the device, if it does."""
        numbers = upload(packed.numbers, self.device) if numbers is None else numbers
        return Inputs(packed, numbers, self.shape, self.tuning)

    @property
    def _has_half_residuals(self) -> bool:
        """Compiled blocks widen their input as they read it. Separate operators would need a pass for that."""
        return self.tuning.compiled and self.precision == torch.bfloat16

    def _through(self, layers: Sequence[Layer], run: Pass, flow: Flow | None = None, recompute: bool = False) -> Flow:
        flow = flow or Flow(torch.empty(0))
        for layer in layers:
            if self._has_half_residuals:
                flow = flow.to(torch.bfloat16 if layer.is_block else torch.float32)
            arguments = self.get_submodule(layer.name), flow, run, run.dropout.get(layer.name)
            if recompute and layer.is_block:
                made = checkpoint(layer.run, *arguments, use_reentrant=False, preserve_rng_state=False)
            else:
                made = layer.run(*arguments)
            flow = replace(made, carried=flow.carried) if flow.carried is not None and made.carried is None else made
        return flow

    def forward(self, run: Pass, flow: Flow | None = None, recompute: bool = False) -> Flow | Loss:
        """With `recompute`, the backward pass runs each block again instead of keeping its activations."""
        flow = self._through(self.layers, run, flow, recompute)
        return self.output(flow, run) if self.ends_in_loss else flow

    def encode(self, sources: Ragged) -> Tensor:
        """[tokens and filler rows, width]. Sources of ascending length pad least."""
        encoder = [layer for layer in self.layers if layer.stack == "encoder"]
        return self._through(encoder, Pass(self.inputs(pack_sources(sources)))).hidden

    def start(self, room: Room, shortlist: Tensor | None = None) -> ModelStepper:
        """With `shortlist`, the stepper scores only those ids, in their order."""
        return ARCHITECTURES[self.shape.architecture].start(self, room, self.output.predictor(shortlist))
