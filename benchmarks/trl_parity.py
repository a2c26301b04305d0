"""The chat example against TRL's SFTTrainer, which gets the same conversations in each batch, but not packed."""

import copy
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import datasets
import transformers
import trl

import runner
from runner.config.load import load_config
from runner.config.targets import build
from runner.runtime.run_folder import RunFolder, read_lines

STEPS = 6
FOLDER = Path(__file__).parents[1] / "examples/chat"
_TURN = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
_MARKED = (
    "{% if message['role'] == 'assistant' %}{{'<|im_start|>assistant\n'}}"
    "{% generation %}{{message['content'] + '<|im_end|>'}}{% endgeneration %}{{'\n'}}"
    f"{{% else %}}{_TURN}{{% endif %}}"
)


def line_numbers(data: runner.hf.Chat, size: int) -> Iterator[list[int]]:
    """Of each step's conversations, from 0."""
    for step in range(STEPS):
        places = "; ".join(map(data.source_of, range(step * size, (step + 1) * size))).split("; ")
        yield [int(place.rpartition(":")[2]) - 1 for place in places]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        overrides = [f"run_dir={folder}/ours", f"work_dir={FOLDER.parents[1]}", f"train.steps={STEPS}"]
        overrides += ["data.shuffle=false", "data.val=null", "task.generate=null", "eval.monitor=val/loss"]
        overrides += ["schedule.warmup=0", "log={every_steps: 1, wandb: {mode: disabled}}"]
        config = load_config(FOLDER / "chat.yaml", overrides)
        task, data = build(config.task), build(config.data.train)
        model = copy.deepcopy(task.model)
        result = runner.fit(config, task=task, train=data)
        ours = [line["train/loss"] for line in read_lines(RunFolder(result.run_dir).metrics)]

        # TRL finds the assistant's tokens only by generation marks, which this model's template lacks.
        tokenizer = transformers.AutoTokenizer.from_pretrained(data.tokenizer)
        tokenizer.chat_template = tokenizer.chat_template.replace(_TURN, _MARKED)
        records = [json.loads(line) for line in (FOLDER / "bookings.jsonl").read_text().splitlines()]
        arguments = trl.SFTConfig(
            f"{folder}/theirs",
            assistant_only_loss=True,
            max_steps=STEPS,
            per_device_train_batch_size=1,
            learning_rate=2e-3,
            weight_decay=0.01,
            bf16=False,
            gradient_checkpointing=False,
            train_sampling_strategy="sequential",
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        )
        trainer = trl.SFTTrainer(
            model, arguments, None, datasets.Dataset.from_list(records), processing_class=tokenizer
        )
        steps, collate = line_numbers(data, config.data.batch_size), trainer.data_collator
        batches = [collate([trainer.train_dataset[number] for number in numbers]) for numbers in steps]
        trainer.train_dataset, trainer.data_collator = batches, lambda items: items[0]
        trainer.args.remove_unused_columns = False
        trainer.train()
        theirs = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    gap = max(abs(one - other) for one, other in zip(ours, theirs, strict=True))
    print(f"The losses of {STEPS} steps, from {ours[0]:.3f} to {ours[-1]:.3f}, differ by at most {gap:.1e}.")
    sys.exit(gap > 1e-4)


if __name__ == "__main__":
    main()
