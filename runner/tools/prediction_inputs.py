"""What a prediction's rows depend on. Half-written ones are taken up again only if all of it is the same."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from runner.checkpoint.manifest import MANIFEST
from runner.data.contents import library_of, members, wrapped
from runner.data.state_digest import state_digest
from runner.datasets import Records, TokenFile
from runner.datasets.cache import Prepared
from runner.datasets.digests import code_digest, digest_of, tokenizer_digest
from runner.hf import Chat
from runner.runtime import bundled
from runner.runtime.own_files import sampled_digest
from runner.setup.content import content_digest
from runner.setup.objects import named_nodes
from runner.setup.provenance import provenance_of
from runner.tools.trained import TrainedRun


class PredictionInputs:
    """The checkpoint, the task, the data, the collate function, and the code and libraries that predict.

    Args:
        run: The run that predicts.
        length: The number of samples, if it is known.
        given_task: The digest of the task that was handed in, if any.
    """

    def __init__(self, run: TrainedRun, length: int | None, given_task: str) -> None:
        config = run.config
        objects = run.objects
        weights = [run.checkpoint["about"]["fingerprint"], sampled_digest(run.checkpoint.folder / MANIFEST)]
        task = [config.task, given_task, config.seed, config.train.precision, code_digest(bundled.PACKAGE)]
        data = [config.data.predict or named_nodes(config.data.test), config.data.collate, length]
        content = content_digest(objects.test)
        objects_digest = digest_of_objects([objects.test, objects.collate, members(type(objects.task))])
        self._key = digest_of([weights, task, data, [content, objects_digest]])
        self._run = run
        self._modules: dict[str, list[str]] = {}  # the user's own, each with its file and that file's digest
        self._versions: dict[str, str] = {}
        self.noted()

    def noted(self) -> dict[str, Any]:
        """Return the inputs as JSON values, with the modules that have been imported since the start."""
        provenance = provenance_of(replace(self._run.objects, test={}), self._run.world.device)
        self._versions |= provenance["versions"]
        for name in provenance["code"].keys() - self._modules.keys():
            file = str(sys.modules[name].__file__)
            self._modules[name] = [file, sampled_digest(Path(file))]
        return {"key": self._key, "modules": self._modules, "versions": self._versions}

    def accepts(self, earlier: dict[str, Any]) -> bool:
        """Return whether the inputs that an earlier launch noted are the same. If so, add them to this launch's."""
        if earlier["key"] != self._key:
            return False
        for library, version in earlier["versions"].items():
            if library in self._versions and self._versions[library] != version:
                return False
        for name, (earlier_file, digest) in earlier["modules"].items():
            file = Path(earlier_file)  # this launch may import the module only later, or have another main script
            if name in self._modules and name not in ("__main__", "__mp_main__"):
                file = Path(self._modules[name][0])
            if not file.is_file() or sampled_digest(file) != digest:
                return False
        self._modules = earlier["modules"] | self._modules
        self._versions = earlier["versions"] | self._versions
        return True


def digest_of_objects(objects: Any) -> str:
    """Return a digest of the user's objects, which also tells apart those that no config or file describes."""
    return state_digest(objects, _stand_in)


def _stand_in(value: Any) -> Any:
    """Return what to digest in place of a value whose own state differs from one launch to the next."""
    if isinstance(value, Prepared):  # the name tells its content, wherever the cache is
        return [value.data.parent.name]
    if library_of(value) == "transformers" and hasattr(type(value), "get_vocab"):
        return [tokenizer_digest(value), value.model_max_length, value.truncation_side]
    if library_of(value) == "transformers" and hasattr(type(value), "to_dict"):  # a config holds a salted hash too
        return value.to_dict()
    return value


def sources_of(run: TrainedRun) -> list[Path]:
    """Return the checkpoint and the data files that the rows are made from."""
    sources = [run.checkpoint.folder]
    for dataset in wrapped(run.objects.test[""]):
        if isinstance(dataset, Records | TokenFile | Chat):
            sources.extend(dataset.files)
    return sources
