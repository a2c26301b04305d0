"""Import Hugging Face's libraries, and load models and tokenizers from the Hub or from a folder."""

from typing import Any

from runner.runtime.errors import InputError, RunError, require

_INSTALL = "'.[hf]' in Lockstep's folder"


def library(name: str) -> Any:
    """Import one of Hugging Face's libraries, or raise an error that says how to install it."""
    return require(name, "This config", _INSTALL)


def pretrained(auto_class: str, name: str, **options: Any) -> Any:
    """Call `from_pretrained` of one of transformers' auto classes, and turn its failures into one-line errors."""
    transformers = library("transformers")
    transformers.utils.logging.disable_progress_bar()
    try:
        return getattr(transformers, auto_class).from_pretrained(name, **options)
    except OSError as error:
        cause = str(error).partition("\n")[0]
        if "connect" in cause.lower():
            # A network failure may be temporary. It is no InputError, so that a SLURM job tries again.
            raise RunError(f"{name} cannot be downloaded: {cause} Fetch it once where there is a network.") from None
        raise InputError(f"{name} cannot be loaded: {cause} Give a name on the Hub, or a folder.") from None
