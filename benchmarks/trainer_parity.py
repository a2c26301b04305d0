"""The distilgpt2 example against the Hugging Face Trainer: the same batches and settings, with dropout off."""

import sys
import tempfile
from pathlib import Path

import torch
import transformers

import runner
from runner.config.load import load_config
from runner.config.targets import build, in_project
from runner.runtime.run_folder import RunFolder, read_lines
from runner.tools.export import export

STEPS = 20
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}


def _labelled(tokens: torch.Tensor) -> dict[str, torch.Tensor]:
    """Nothing predicts the first token, so it is masked: else the Trainer may count it when it takes the mean."""
    return {"input_ids": tokens, "labels": torch.cat([torch.tensor([-100]), tokens[1:]])}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        overrides = [
            f"run_dir={folder}/ours",
            f"train.steps={STEPS}",
            "data.shuffle=false",
            "data.val=null",
            "schedule.warmup=0",
        ]
        overrides += ["log={every_steps: 1, wandb: {mode: disabled}}", *(f"task.{key}=0.0" for key in NO_DROPOUT)]
        config = load_config(Path(__file__).parents[1] / "examples/finetune/distilgpt2.yaml", overrides)
        result = runner.fit(config)
        ours = [line["train/loss"] for line in read_lines(RunFolder(result.run_dir).metrics)]

        with in_project(config):
            data = build(config.data.train)
        arguments = transformers.TrainingArguments(
            f"{folder}/theirs",
            max_steps=STEPS,
            per_device_train_batch_size=8,
            learning_rate=1e-4,
            weight_decay=0.01,
            train_sampling_strategy="sequential",
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        )
        trainer = transformers.Trainer(
            transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", **NO_DROPOUT),
            arguments,
            train_dataset=[_labelled(data[index]["input_ids"]) for index in range(8 * STEPS)],
        )
        trainer.train()
        theirs = [line["loss"] for line in trainer.state.log_history if "loss" in line]

        exported = export(result.run_dir, "last", None)
        tokens = transformers.AutoTokenizer.from_pretrained(exported)("The while statement", return_tensors="pt")
        loaded = transformers.AutoModelForCausalLM.from_pretrained(exported)
        same_logits = torch.equal(loaded(**tokens).logits, result.task.model.cpu().eval()(**tokens).logits)
    gap = max(abs(one - other) for one, other in zip(ours, theirs, strict=True))
    print(f"The losses of {STEPS} steps differ by at most {gap:.1e}. The export's logits are the same: {same_logits}.")
    sys.exit(gap > 1e-4 or not same_logits)


if __name__ == "__main__":
    main()
