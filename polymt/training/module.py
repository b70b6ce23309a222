"""The module that every engine drives: a model with a stage's settings. And the packing of its micro-batches."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace

import torch
from torch import Tensor, nn

from polymt.core.config.stages import TrainStage
from polymt.core.devices import keep_freed_memory
from polymt.core.registry import AUXILIARY_HEADS
from polymt.data.batch import Batch
from polymt.models.batch import PackedBatch, pack
from polymt.models.config import ModelConfig
from polymt.models.head import Head, Loss
from polymt.models.kernels.options import KernelOptions, prepare_compiler
from polymt.models.layers.dropout import draw_starts
from polymt.models.layers.parts import add_rows
from polymt.models.model import Model, layers_with_dropout
from polymt.training.job import TrainJob


class Packer:
    def __init__(self, config: ModelConfig, stage: TrainStage, few_shapes: bool) -> None:
        self._layers, self._stage, self._few_shapes = layers_with_dropout(config), stage, few_shapes
        self._is_prompted = config.is_prompted

    def for_training(self, batch: Batch, key: tuple[int | str, ...], dropout: float, loss_factor: float) -> PackedBatch:
        """`key` seeds the dropout."""
        stage, starts = self._stage, draw_starts(self._layers, key) if dropout else None
        return replace(
            pack(batch, self._few_shapes, starts, loss_factor, self._is_prompted),
            dropout_rate=dropout,
            dropout_layers=self._layers,
            label_smoothing=0.0 if stage.minimum_risk else stage.label_smoothing,  # it would pull on rejected samples
            consistency=stage.consistency,
        )

    def for_validation(self, batch: Batch) -> PackedBatch:
        return pack(batch, self._few_shapes, is_prompted=self._is_prompted)


class TrainModule(nn.Module):
    """In a pipeline, `model` has only one stage's layers."""

    def __init__(self, model: Model, job: TrainJob, device: torch.device, kernel_options: KernelOptions) -> None:
        super().__init__()
        keep_freed_memory()
        self.model, self.device = model, device
        self.loss_scale = 1.0  # for fp16
        self._casts: list[tuple[Tensor, Tensor]] = []  # a copy in half precision, and its weight
        model.configure(kernel_options, job.precision_on(device))
        model.encoder.recomputes = model.decoder.recomputes = job.stage.activation_checkpointing
        self.trained = {name: parameter for name, parameter in model.weights().items() if name in job.trained_sizes}
        for name, parameter in model.weights().items():
            parameter.requires_grad_(name in self.trained)
        if self.scales_loss:
            for parameter in self.trained.values():  # so that no engine ever sees a scaled gradient
                parameter.register_hook(lambda gradient: gradient / self.loss_scale)

    def forward(self, batch: PackedBatch, loss_sums: Tensor) -> Tensor:
        return self.objective(self.model(batch), batch, loss_sums)

    def objective(self, loss: Loss, batch: PackedBatch, loss_sums: Tensor) -> Tensor:
        """The loss to differentiate. Each group's is added to `loss_sums`."""
        loss_sums.index_add_(0, loss.groups, loss.by_label.double())
        return loss.total * (batch.loss_factor * self.loss_scale)

    def learn(self, batch: PackedBatch, loss_sums: Tensor) -> None:
        """One micro-batch's gradient is added to the weights' own."""
        self(batch, loss_sums).backward()
        for tokens, gradient in self.lookup_gradients():
            assert self.model.embedding.weight.grad is not None
            add_rows(self.model.embedding.weight.grad, tokens, gradient)

    @property
    def scales_loss(self) -> bool:
        return self.model.precision == torch.float16

    def set_lookups_aside(self) -> nn.Parameter | None:
        """Returns the embedding's weight, if `lookup_gradients` will now have to be added to its gradient.

        It needs the whole model, in which the loss gives that weight the rest of its gradient.
        """
        if not (self.model.config.tied and self.model.embedding.weight.requires_grad):
            return None
        self.model.embedding.lookups = []
        return self.model.embedding.weight

    def lookup_gradients(self) -> Iterator[tuple[Tensor, Tensor]]:
        """After a backward pass: the tokens of each lookup, and the gradient of their rows."""
        while self.model.embedding.lookups:
            tokens, rows = self.model.embedding.lookups.pop()
            if rows.grad is not None:
                yield tokens, rows.grad / self.loss_scale if self.scales_loss else rows.grad

    def used_in_bf16(self) -> list[nn.Parameter]:
        """The weights that give the same results if they are rounded to it beforehand."""
        if self.model.precision != torch.bfloat16:
            return []
        matrices = [module.weight for module in self.model.linears()]
        scores_in_float32 = any(name in AUXILIARY_HEADS for name in self.model.config.task_heads)
        return matrices if scores_in_float32 else matrices + self.model.vocabulary_weights()

    def keep_cast_copies(self) -> None:
        """So that weights are cast once a step, by `refresh_cast_copies`. They must be whole and on their device."""
        precision, head = self.model.precision, self.model.head
        if precision == torch.float32:
            return
        for module in self.model.linears():
            module.copies = tuple(operand.detach().to(precision) for operand in module.operands)
            self._casts += zip(module.copies, module.operands, strict=True)
        if isinstance(head, Head):
            head.weight_copy = head.cast_weight()
            self._casts.append((head.weight_copy[: head.vocab_size], head.weight))
        self._casts = [(copy, weight) for copy, weight in self._casts if weight.requires_grad]

    @torch.no_grad()
    def refresh_cast_copies(self) -> None:
        if self._casts:
            torch._foreach_copy_([copy for copy, _ in self._casts], [weight for _, weight in self._casts])

    def compile_blocks(self) -> None:
        """A branch sees only rows, so one compilation serves every branch of its kind, and every batch.

        Given a whole block, Inductor keeps copies in float32 between its kernels, and moves a sixth more bytes.
        """
        prepare_compiler()
        for copy, _ in self._casts:
            torch._dynamo.mark_static(copy)
        for block in (*self.model.encoder.blocks, *self.model.decoder.blocks):
            for branch in block.children():
                branch.compile(fullgraph=True, dynamic=True)

    def with_checked_kernels(self) -> AbstractContextManager[object]:
        """What the check at start-up has not compiled runs uncompiled, rather than through unchecked kernels."""
        return torch.compiler.set_stance("eager_on_recompile") if self.model.kernel_options.compiled else nullcontext()

    def uncompiled(self) -> AbstractContextManager[object]:
        return torch.compiler.set_stance("force_eager") if self.model.kernel_options.compiled else nullcontext()

    @contextmanager
    def not_learning(self) -> Iterator[None]:
        """For validating and sampling, which are too rare to be worth compiling."""
        with torch.no_grad(), self.uncompiled():
            yield
