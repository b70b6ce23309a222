"""The module that every engine drives: a model, or a pipeline's part of one, with a stage's settings."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor, nn

from polymt.config.stages import TrainStage
from polymt.devices import keep_freed_memory, pick_dtype
from polymt.kernels.tuning import Tuning
from polymt.model.dropout import MASKS_PER_LAYER, Dropout, long_mask
from polymt.model.network import Model
from polymt.model.parts import add_rows
from polymt.model.seams import Flow, Pass
from polymt.model.weights import frozen_parameters
from polymt.train.micro_batches import MicroBatch, layers_with_dropout


class Learner(nn.Module):
    def __init__(self, model: Model, stage: TrainStage, device: torch.device, tuning: Tuning) -> None:
        super().__init__()
        keep_freed_memory()
        self.model, self.device, self._stage = model, device, stage
        self.loss_scale = 1.0  # for fp16
        self._layers_with_dropout = layers_with_dropout(model.shape)
        model.tune(tuning, pick_dtype(stage.precision, device, model.shape.is_t5))
        frozen = frozen_parameters(model.shape, stage.freeze)
        self.trained = {name: parameter for name, parameter in model.weights().items() if name not in frozen}
        for name, parameter in model.weights().items():
            parameter.requires_grad_(name not in frozen)
        if self.scales_loss:
            for parameter in self.trained.values():  # so that no engine ever sees a scaled gradient
                parameter.register_hook(lambda gradient: gradient / self.loss_scale)

    @property
    def scales_loss(self) -> bool:
        return self.model.precision == torch.float16

    def set_lookups_aside(self) -> nn.Parameter | None:
        """Returns the embedding's weight, if `lookup_gradients` will now have to be added to its gradient.

        It needs the whole model, in which the loss gives that weight the rest of its gradient.
        """
        if not (self.model.shape.tied and self.model.embedding.weight.requires_grad):
            return None
        self.model.embedding.lookups = []
        return self.model.embedding.weight

    def lookup_gradients(self) -> Iterator[tuple[Tensor, Tensor]]:
        """After a backward pass: the tokens of each lookup, and the gradient of their rows."""
        while self.model.embedding.lookups:
            tokens, rows = self.model.embedding.lookups.pop()
            if rows.grad is not None:
                yield tokens, rows.grad / self.loss_scale if self.scales_loss else rows.grad

    def learn(self, run: Pass, loss_sums: Tensor) -> None:
        """One micro-batch's gradient is added to the weights' own."""
        self(run, loss_sums).backward()
        for tokens, gradient in self.lookup_gradients():
            assert self.model.embedding.weight.grad is not None
            add_rows(self.model.embedding.weight.grad, tokens, gradient)

    def with_checked_kernels(self) -> AbstractContextManager[object]:
        """What the check at start-up has not compiled runs uncompiled, rather than through unchecked kernels."""
        return torch.compiler.set_stance("eager_on_recompile") if self.model.tuning.compiled else nullcontext()

    def uncompiled(self) -> AbstractContextManager[object]:
        return torch.compiler.set_stance("force_eager") if self.model.tuning.compiled else nullcontext()

    @contextmanager
    def not_learning(self) -> Iterator[None]:
        """For validating and sampling, which are too rare to be worth compiling."""
        with torch.no_grad(), self.uncompiled():
            yield

    def training_pass(self, batch: MicroBatch, numbers: Tensor | None = None) -> Pass:
        """It takes the batch to the device, unless it is there already, in `numbers`."""
        stage, inputs, dropout = self._stage, self.model.inputs(batch.packed, numbers), {}
        if batch.dropout:
            size = max(len(inputs["source_tokens"]), len(inputs["target_tokens"])) * self.model.shape.width
            mask = long_mask(batch.dropout, self.device, self.model.precision).covering(size)
            starts = zip(self._layers_with_dropout, inputs["dropout_starts"].split(MASKS_PER_LAYER), strict=True)
            dropout = {layer: Dropout(mask, own.detach()) for layer, own in starts}
        smoothing = 0.0 if stage.minimum_risk else stage.label_smoothing  # it would pull on rejected samples
        return Pass(inputs, dropout, smoothing, stage.consistency)

    def validation_pass(self, batch: MicroBatch) -> Pass:
        return Pass(self.model.inputs(batch.packed))

    def _flow_from(self, activations: Tensor, run: Pass) -> Flow:
        carried = None
        if self.model.shape.w2v_head:
            hidden_rows = int(run.inputs.media.speech.is_hidden.sum())
            activations, carried = activations.tensor_split([len(activations) - hidden_rows])
        if self.model.shape.translates and self.model.layers[0].stack == "decoder":
            memory, hidden = activations.tensor_split([len(run.inputs["source_tokens"])])
            return Flow(hidden, memory, carried)
        return Flow(activations, carried=carried)

    def forward(self, run: Pass, loss_sums: Tensor, activations: Tensor | None = None) -> Tensor:
        """The loss to differentiate, with each group's added to `loss_sums`; or what the pipeline's next part needs.

        Every part has the batch from its own feed, so only activations pass between them, as one tensor.
        """
        flow = None if activations is None else self._flow_from(activations, run)
        result = self.model(run, flow, recompute=self._stage.activation_checkpointing and torch.is_grad_enabled())
        if isinstance(result, Flow):
            parts = [part for part in (result.memory, result.hidden, result.carried) if part is not None]
            return (torch.cat(parts) if len(parts) > 1 else result.hidden).float()
        loss_sums.index_add_(0, run.inputs["label_groups"], result.by_label.double())
        return result.total * (run.inputs.floats("loss_factor")[0] * self.loss_scale)
