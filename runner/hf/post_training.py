"""Tasks that train a language model against another one or a reward: DPO, distillation and GRPO."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from runner.hf import adapters, generation, parallel
from runner.hf.collate import SIDES
from runner.hf.encoding import RECORD
from runner.hf.generation import Question
from runner.hf.lazy_logits import for_each_target, log_probabilities, next_labels
from runner.hf.pretrained import Inputs, load_model, tokenizer_beside
from runner.hf.tasks import CausalLM
from runner.parallel import Mesh
from runner.runtime.errors import InputError
from runner.runtime.torch_internals import is_fake, without_function_modes
from runner.tasks.cross_entropy import as_mean_over_labels, as_mean_over_samples
from runner.tasks.task import IGNORED, without_backward

COMPLETIONS = "completions"  # the output of `GRPO` that has a micro-batch's `Completion`s
_LEAST_SPREAD = 1e-4  # is added to the deviation of a prompt's rewards, which divides them
_PLAIN_SAMPLING = {"temperature": 1.0, "top_k": 0}


class WithFrozenModel(CausalLM):
    """The base of the tasks here, which may hold a second model that is not trained, and that no checkpoint has."""

    _starts_as_reference = False  # whether the loss compares the model with what it was when the task was built
    _given: tuple[str, str | None] | None = None  # the key of a second model that the user gave, and its name

    def check_init_from(self, skip: Sequence[str]) -> None:
        """Raise as `CausalLM` does for the patterns in `skip`, and if the reference would be other weights."""
        super().check_init_from(skip)
        if self._starts_as_reference:
            raise InputError(
                f"The reference of {type(self).__name__} is task.model as it is built, and train.init_from loads other "
                "weights. Export those and name them as task.model, or name the reference in task.reference."
            )

    def _keep_given(self, key: str, model: str | nn.Module, options: Mapping[str, Any]) -> Any:
        self._given = key, model if isinstance(model, str) else None
        return self._frozen(model, options)

    def _frozen(self, model: str | nn.Module, options: Mapping[str, Any]) -> Any:
        """Return a second model, frozen. Of the first one's `options`, it shares those that say how to compute."""
        shared = options.keys() & {"attn_implementation", "experts_implementation", "trust_remote_code"}
        settings = {key: options[key] for key in shared}
        second = load_model(self._auto_class, model, settings) if isinstance(model, str) else model
        self._leave_frozen_out()
        return second.requires_grad_(False).eval()

    def check_same_words(self) -> None:
        """Raise unless a second model means the same by each token. Its output layer may be padded to another size."""
        if not self._given:
            return
        key, name = self._given
        other = getattr(self, key)
        ours = self._load_tokenizer()
        theirs = tokenizer_beside(name) if name else None
        sizes = [model.config.get_text_config().vocab_size for model in (self.model, other)]
        fits = sizes[0] == sizes[1]
        if ours and theirs:
            known = theirs.get_vocab()
            fits = len(ours) <= sizes[1] and all(known.get(word) == token for word, token in ours.get_vocab().items())
        if not fits:
            raise InputError(f"task.{key} has another vocabulary than task.model. Name a model of the same family.")

    def _set_reference(self, reference: str | nn.Module | None, options: Mapping[str, Any]) -> None:
        """Keep the named model, or else the one that the task starts with. Under LoRA, that needs no copy."""
        self.reference = None
        self._starts_as_reference = reference is None
        if reference is not None:
            self.reference = self._keep_given("reference", reference, options)
        elif adapters.can_go_back(self.model):
            adapters.keep_start(self.model, self._has_new_adapters)
        else:
            self.reference = self._frozen(copy.deepcopy(self.model), options)

    def _turn_dropout_off(self) -> None:
        """Turn the model's own dropout off, under which it would differ from itself. LoRA's is the user's choice."""
        for name, module in self.model.named_modules():
            if isinstance(module, nn.Dropout) and "lora_dropout" not in name:
                module.p = 0.0
            for key, value in vars(module).items():  # attention and whole layers have a rate, and no such module
                if isinstance(value, float) and ("dropout" in key or "layerdrop" in key):
                    vars(module)[key] = 0.0

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _under_reference(self, batch: Inputs, targets: Tensor, temperature: float = 1.0) -> Tensor:
        """Return the log-probability that the reference gives to each target."""
        with without_backward():
            if self.reference is not None:
                return log_probabilities(self._run(self.reference, batch).logits, targets, temperature)
            with adapters.as_at_start(self.model), _evaluating(self.model):
                return log_probabilities(self._run(self.model, batch).logits, targets, temperature)

    def parallelize(self, mesh: Mesh) -> None:
        """Split the model, and any second one, by tensor and by expert as `mesh` says."""
        if mesh["context"].size() > 1:
            raise InputError(f"{type(self).__name__} cannot split its rows. Set train.parallel.context=1.")
        super().parallelize(mesh)
        for second in self.children():
            if second is self.model:
                continue
            if hasattr(second, "tp_plan") and mesh["tensor"].size() > 1:
                parallel.split_tensors(adapters.without_wrapper(second), mesh)
            if getattr(second, "ep_plan", None) and mesh["expert"].size() > 1:
                parallel.split_mixtures(adapters.without_wrapper(second), mesh)


class DPO(WithFrozenModel):
    """Direct preference optimization, on `runner.hf.Pairs`.

    Args:
        model: As for `CausalLM`.
        beta: The larger it is, the closer the model stays to the reference.
        reference: A name on the Hub, a folder or a model. Default: `model` as it starts.
        options: As for `CausalLM`, such as `lora`.
    """

    def __init__(
        self, model: str | nn.Module, beta: float = 0.1, reference: str | nn.Module | None = None, **options: Any
    ) -> None:
        _check_positive(beta, "beta")
        super().__init__(model, **options)
        self.beta = beta
        self._turn_dropout_off()
        self._set_reference(reference, options)

    def forward(self, batch: Any) -> dict[str, Tensor]:
        """Return the mean loss of the pairs in `batch`, how often the chosen answer gains more, and by how much."""
        both = {name: torch.cat([batch[side][name] for side in SIDES]) for name in batch["chosen"]}
        targets = next_labels(self._labels(both))
        rows = _unmasked(both["input_ids"])
        under_reference = self._under_reference(rows, targets)
        output = self._run(self.model, rows)
        chosen, rejected = (self.beta * (log_probabilities(output.logits, targets) - under_reference).sum(1)).chunk(2)
        loss = -functional.logsigmoid(chosen - rejected).mean()
        is_predicted = targets != IGNORED
        by_row = is_predicted / is_predicted.sum(1, keepdim=True)
        return {
            "loss": self._with_router_loss(loss, output.get("router_logits"), both, by_row),
            "accuracy": (chosen > rejected).float().mean(),
            "margin": (chosen - rejected).mean(),
            "chosen_reward": chosen.mean(),
            "rejected_reward": rejected.mean(),
        }

    def weight(self, batch: Any) -> Any:
        """Return how many pairs `batch` has."""
        if not isinstance(batch, Mapping) or not all(isinstance(batch.get(side), Mapping) for side in SIDES):
            raise InputError("DPO learns from pairs, and the batch has none. Read the data with runner.hf.Pairs.")
        if any((batch[side]["attention_mask"].diff() > 0).any() for side in SIDES):
            raise InputError("DPO takes rows that are padded at their end, as runner.hf.Collator pads them.")
        return len(batch["chosen"]["input_ids"])

    def _with_prompts(self, batch: Any) -> Any:
        return batch.get("chosen", batch)


class Distill(WithFrozenModel):
    """Teaches the model the teacher's distribution of each token that `CausalLM` would predict.

    The loss is the KL divergence from the teacher, times the square of the temperature.

    Args:
        model: As for `CausalLM`.
        teacher: A name on the Hub, a folder or a model, with the same vocabulary.
        temperature: Divides both models' logits.
        options: As for `CausalLM`, such as `lora`.
    """

    def __init__(
        self, model: str | nn.Module, teacher: str | nn.Module, temperature: float = 1.0, **options: Any
    ) -> None:
        _check_positive(temperature, "temperature")
        super().__init__(model, **options)
        self.temperature = temperature
        self.teacher = self._keep_given("teacher", teacher, options)

    def forward(self, batch: Inputs) -> dict[str, Tensor]:
        """Return the mean loss of the tokens that are predicted in `batch`, and their usual cross-entropy."""
        targets = next_labels(self._labels(batch))
        is_predicted = targets != IGNORED
        teachers_logits = self._teachers_logits(batch)
        output = self._run(self.model, batch)
        logits = [output.logits, teachers_logits]
        values = for_each_target(self._compare, targets, logits, skips_ignored="labels" in batch)
        loss, cross_entropy = values.sum((0, 1)) / is_predicted.sum()
        loss = self._with_router_loss(loss, output.get("router_logits"), batch, is_predicted)
        return {"loss": loss, "cross_entropy": cross_entropy}

    def _teachers_logits(self, batch: Inputs) -> Any:
        with without_backward():
            return self._run(self.teacher, batch).logits

    def _compare(self, targets: Tensor, student: Tensor, teacher: Tensor) -> Tensor:
        """Return the loss and the cross-entropy of some tokens, from both models' logits."""
        cross_entropy = functional.cross_entropy(student.detach(), targets, reduction="none")
        words = min(student.shape[1], teacher.shape[1])
        wanted = (teacher[:, :words] / self.temperature).log_softmax(1)
        given = (student[:, :words] / self.temperature).log_softmax(1)
        divergence = (wanted.exp() * (wanted - given)).sum(1)
        return torch.stack([divergence * self.temperature**2, cross_entropy], 1)


class Completion(NamedTuple):
    """What the model has answered to a prompt, and the reward for it."""

    prompt: str
    text: str
    reward: float


class GRPO(WithFrozenModel):
    """Group relative policy optimization: the model learns from those of its own answers that beat the others.

    Each step samples its answers anew, and the loss is a mean over all their tokens. Validation gives each prompt one
    answer, as the export will, and its loss is minus the reward.

    Args:
        model: As for `CausalLM`.
        reward: Gets a record and the text of an answer, and returns a number.
        generations: How many answers each prompt gets in training.
        generate: As for `CausalLM`. Its `temperature`, `top_p` and the like are those of training.
        beta: The weight of the KL divergence from the reference.
        reference: As for `DPO`, if `beta` is not 0.
        options: As for `CausalLM`, such as `lora`.
    """

    knows_denominator = False  # the tokens are counted as they are sampled

    def __init__(
        self,
        model: str | nn.Module,
        reward: Callable[[Any, str], float],
        generations: int = 8,
        generate: Mapping[str, Any] | None = None,
        beta: float = 0.0,
        reference: str | nn.Module | None = None,
        **options: Any,
    ) -> None:
        if not callable(reward):
            raise InputError("task.reward must be a function. Name it, as in {_target_: my.reward, _partial_: true}.")
        if type(generations) is not int or generations < 2:
            raise InputError("GRPO compares a prompt's answers with each other. Give task.generations 2 or more.")
        if beta != 0 or reference is not None:
            _check_positive(beta, "beta")
        super().__init__(model, generate={} if generate is None else generate, **options)
        assert self.generation
        if self.generation.metrics or self.generation.options.get("num_beams", 1) > 1:
            raise InputError("GRPO samples its answers, and scores them by the reward. Remove metrics and num_beams.")
        self.generation.options["num_beams"] = 1
        self.reward = reward
        self.generations = generations
        self.beta = beta
        self._sampling: dict[str, Any] = _PLAIN_SAMPLING | self.generation.options | {"do_sample": True}
        _check_positive(self._sampling["temperature"], "generate.temperature")
        self._turn_dropout_off()
        if beta:
            self._set_reference(reference, options)

    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def forward(self, batch: Any) -> dict[str, Any]:
        """Answer the prompts in `batch`. Return the loss, the mean reward, its spread, and the answers' length."""
        count = self.generations if self.training else 1
        prompts, answers, completions = self._answer(batch, count)
        device = batch["input_ids"].device
        rewards = torch.tensor([completion.reward for completion in completions]).view(-1, count)
        has_ended = [self._has_ended(answer) for answer in answers]
        means = {
            "reward": float(rewards.mean()),
            "length": sum(map(len, answers)) / len(answers),
            "unfinished": 1 - sum(has_ended) / len(answers),
        }
        if not self.training:
            return {"loss": torch.tensor([-means["reward"]], device=device), **means}

        spreads = rewards.std(1, keepdim=True)
        advantages = ((rewards - rewards.mean(1, keepdim=True)) / (spreads + _LEAST_SPREAD)).view(-1, 1)
        outputs = self._loss(prompts, answers, advantages.to(device))
        means["reward_spread"] = float(spreads.mean())
        for name, value in means.items():
            outputs[name] = as_mean_over_samples(torch.tensor(value))
        return {**outputs, COMPLETIONS: tuple(completions)}

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _answer(self, batch: Any, count: int) -> tuple[list[list[int]], list[list[int]], list[Completion]]:
        """Return each prompt's tokens `count` times, the tokens of the answers, and those as rewarded texts."""
        assert self.generation
        if is_fake(batch["input_ids"]):
            raise NotImplementedError("GRPO's rows are as long as its answers, which only generating can tell")
        prompts = [prompt for prompt in generation.unpadded_rows(batch) for _ in range(count)]
        questions = [Question(prompt, answer=[]) for prompt in prompts]
        if self.training:
            # Sharded weights are gathered in step all the same: a process that has ended stands in for the others.
            options = self._sampling | {"synced_gpus": False}
            # The model's own settings would make the samples those of another policy than the one that is trained.
            plainly = generation.without_own_settings(self.model)
            with without_backward(), without_function_modes(), _evaluating(self.model), plainly:
                answers = self.generation.answers(self.model, questions, self._end_tokens, **options)
        else:
            answers = self._generate(questions)

        tokenizer = self._text_tokenizer
        completions = []
        for number, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
            text = tokenizer.decode(answer[:-1] if self._has_ended(answer) else answer, skip_special_tokens=True)
            reward = _as_reward(self.reward(batch[RECORD][number // count], text), text)
            completions.append(Completion(tokenizer.decode(prompt), text, reward))
        return prompts, answers, completions

    def _has_ended(self, answer: list[int]) -> bool:
        assert self.generation
        return answer[-1] in self.generation.stops(self._end_tokens)

    def _loss(self, prompts: list[list[int]], answers: list[list[int]], advantages: Tensor) -> dict[str, Tensor]:
        """Return the mean loss of the answers' tokens and, with a reference, their divergence from it."""
        pairs = list(zip(prompts, answers, strict=True))
        tokens = _padded([prompt + answer for prompt, answer in pairs], 0, advantages.device)
        labels = _padded([[IGNORED] * len(prompt) + answer for prompt, answer in pairs], IGNORED, advantages.device)
        targets = next_labels(labels)
        is_predicted = targets != IGNORED
        rows = _unmasked(tokens)
        temperature = self._sampling["temperature"]

        under_reference = self._under_reference(rows, targets, temperature) if self.beta else None
        output = self._run(self.model, rows)
        given = log_probabilities(output.logits, targets, temperature)
        ratios = (given - given.detach()).exp() * is_predicted  # 1, with the gradient of the probability's logarithm
        losses = -ratios * advantages
        outputs = {}
        if under_reference is not None:
            divergences = (under_reference - given).exp() - (under_reference - given) - 1
            losses = losses + self.beta * divergences * ratios
            outputs["kl"] = divergences.detach().sum() / is_predicted.sum()
        is_token = _padded([[1] * len(prompt + answer) for prompt, answer in pairs], 0, advantages.device)
        loss = losses.sum() / is_predicted.sum()
        loss = self._with_router_loss(loss, output.get("router_logits"), {"attention_mask": is_token}, is_predicted)
        return {"loss": as_mean_over_labels(loss, targets), **outputs}

    def weight(self, batch: Any) -> Any:
        """Return how many prompts `batch` has."""
        if not isinstance(batch, Mapping) or RECORD not in batch:
            raise InputError("GRPO collates its records itself. Give it a dataset of them, and no data.collate.")
        return len(batch[RECORD])

    def _questions_in(self, batch: Inputs) -> list[Question]:
        return [Question(prompt, answer=[]) for prompt in generation.unpadded_rows(batch)]

    def parallelize(self, mesh: Mesh) -> None:
        """Refuse any `mesh`, since its processes would have to generate in step."""
        raise InputError("GRPO cannot be used with train.parallel. Shard the weights with train.strategy=fsdp.")


def _check_positive(value: Any, key: str) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise InputError(f"task.{key} is {value!r}. Give a number above 0.")


def _as_reward(value: Any, completion: str) -> float:
    with suppress(TypeError, ValueError, RuntimeError):
        if not isinstance(value, str) and math.isfinite(float(value)):
            return float(value)
    raise InputError(f"task.reward returned {value!r} for {completion[:80]!r}. Return one finite number.")


def _unmasked(tokens: Tensor) -> Inputs:
    """Return a model's inputs for rows that are padded at their end. No token sees that, so a mask only costs time."""
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}


def _padded(rows: list[list[int]], value: int, device: torch.device) -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=value).to(device)


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """Put a model in eval mode for a `with` block, and each of its modules back in the mode that it had."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
