"""The other trainers, each as its documentation sets it up, with its own progress bar and logging."""

import logging
import tempfile
from typing import Any

import torch
from torch import nn
from torch.utils.data import default_collate

from benchmarks.harness import DEVICE, LOG_EVERY, Tick, Workload, to_device
from benchmarks.loops import accumulation, autocast, finish_step, loader, optimizer_and_schedule


def lightning(workload: Workload, task: nn.Module, tick: Tick) -> None:
    import lightning

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.task = torch.compile(task) if workload.compile else task

        def training_step(self, batch: Any, index: int) -> Any:
            self.log("loss", loss := self.task(batch), prog_bar=True)
            return loss

        def on_train_batch_end(self, outputs: Any, batch: Any, index: int) -> None:
            if (index + 1) % accumulation(workload) == 0:
                tick()

        def configure_optimizers(self) -> Any:
            optimizer, schedule = optimizer_and_schedule(workload, task)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    with tempfile.TemporaryDirectory() as folder:
        lightning.Trainer(
            max_steps=workload.steps,
            devices=1,
            gradient_clip_val=1.0,
            accumulate_grad_batches=accumulation(workload),
            precision="bf16-mixed" if workload.bf16 else "32-true",
            log_every_n_steps=LOG_EVERY,
            logger=lightning.pytorch.loggers.CSVLogger(folder),
            callbacks=[lightning.pytorch.callbacks.TQDMProgressBar(refresh_rate=LOG_EVERY)],
            enable_checkpointing=False,
        ).fit(Module(), loader(workload))


def accelerate(workload: Workload, task: nn.Module, tick: Tick) -> None:
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState
    from tqdm import tqdm

    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = Accelerator(
        gradient_accumulation_steps=accumulation(workload), mixed_precision="bf16" if workload.bf16 else "no"
    )
    model, batches, optimizer, schedule = accelerator.prepare(
        task, loader(workload), *optimizer_and_schedule(workload, task)
    )
    bar, step = tqdm(total=workload.steps), 0
    for batch in batches:
        with accelerator.accumulate(model):
            accelerator.backward(loss := model(batch))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            bar.update()
            if (step := step + 1) % LOG_EVERY == 0:
                bar.set_postfix(loss=loss.item(), refresh=False)
            tick()
            if step == workload.steps:
                break
    bar.close()


def hf_trainer(workload: Workload, task: nn.Module, tick: Tick) -> None:
    import transformers

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.task = task

        def forward(self, batch: Any) -> Any:
            return {"loss": self.task(batch)}

    class Ticker(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            tick()

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=workload.steps,
            per_device_train_batch_size=workload.micro_batch_size or workload.batch_size,
            gradient_accumulation_steps=accumulation(workload),
            logging_steps=LOG_EVERY,
            bf16=workload.bf16,
            torch_compile=workload.compile,
            use_cpu=DEVICE.type == "cpu",
            save_strategy="no",
            report_to="none",
            remove_unused_columns=False,
        )
        transformers.Trainer(
            Model(),
            arguments,
            data_collator=lambda samples: {"batch": default_collate(samples)},
            train_dataset=workload.data,
            optimizers=optimizer_and_schedule(workload, task.to(DEVICE), fused=True),  # fused is its default
            callbacks=[Ticker()],
        ).train()


def ignite(workload: Workload, task: nn.Module, tick: Tick) -> None:
    from ignite.engine import Engine, Events
    from ignite.handlers import ProgressBar

    optimizer, schedule = optimizer_and_schedule(workload, task.to(DEVICE))
    count = accumulation(workload)

    def update(engine: Any, batch: Any) -> Any:
        with autocast(workload):
            loss = task(to_device(batch))
        (loss / count if count > 1 else loss).backward()
        if engine.state.iteration % count == 0:
            nn.utils.clip_grad_norm_(task.parameters(), 1.0)
            finish_step(optimizer, schedule)
            tick()
        return loss.detach()

    engine, every = Engine(update), Events.ITERATION_COMPLETED(every=LOG_EVERY * count)
    ProgressBar().attach(engine, output_transform=lambda loss: {"loss": loss.item()}, event_name=every)
    engine.run(loader(workload), max_epochs=1, epoch_length=workload.steps * count)


PEERS = {"Lightning": lightning, "Accelerate": accelerate, "HF Trainer": hf_trainer, "Ignite": ignite}
