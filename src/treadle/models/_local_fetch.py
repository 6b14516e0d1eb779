"""Downloads a model from Hugging Face into the cache.

A model's folder is filled under another name by whoever holds its lock, and then renamed. So a folder that
exists is whole, whatever was interrupted or started twice.
"""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
from httpx2 import HTTPError
from huggingface_hub import hf_hub_download, list_repo_files
from huggingface_hub.errors import HFValidationError, LocalEntryNotFoundError, OfflineModeIsEnabled
from huggingface_hub.utils.tqdm import tqdm

from treadle.core._errors import ConfigError
from treadle.models._local_convert import SOURCES, convert
from treadle.models._local_smollm2 import REPOSITORY, REVISION

_DEFAULT_PEAK_BYTES = 5_300_000_000  # the download and its conversion, side by side
_USUAL_QUANTISATION = "Q4_K_M"
_SHARD = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$")


def fetch(spec: str, folder: Path) -> None:
    """Make `folder` hold the GGUF files of `OWNER/NAME[:CHOICE]`, or of the default model."""
    staging = folder.with_name(f"{folder.name}.partial")
    try:
        with _locked(folder):
            if any(folder.rglob("*.gguf")):
                return
            staging.mkdir(exist_ok=True)
            for leftover in list(staging.rglob("*.incomplete")):
                leftover.unlink()
            if spec:
                _download_gguf(spec, staging)
            else:
                _build_default(staging)
            for file in staging.rglob("*.gguf"):
                with file.open("r+b") as written:
                    os.fsync(written.fileno())
            shutil.rmtree(folder, ignore_errors=True)  # what is left where the model was deleted
            staging.rename(folder)
    except (HTTPError, HFValidationError, LocalEntryNotFoundError, OfflineModeIsEnabled) as error:
        raise ConfigError(
            f"Can't download {spec or REPOSITORY} from Hugging Face. Check the connection and the "
            f"name, and set HF_TOKEN if the model is gated; or use a file, as in `local:PATH.gguf`. ({error})"
        ) from error
    except OSError as error:
        raise ConfigError(
            f"Can't store the model in {folder.parent}: {error}. Free some disk space, or point "
            "TREADLE_CACHE at another folder."
        ) from error


class _Progress(tqdm):
    """A bar for whatever takes a while, also where standard error is a log."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options |= {"disable": False, "delay": 1, "mininterval": 1}
        super().__init__(*args, **options)  # type: ignore[no-untyped-call]


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(f"{folder}.lock")
    with _Progress(bar_format="Waiting for another process to fetch the model: {elapsed}") as waiting:
        while not lock.is_locked:
            with suppress(filelock.Timeout):
                lock.acquire(timeout=0.5)
            waiting.update()
    try:
        yield
    finally:
        lock.release()


def _build_default(staging: Path) -> None:
    sources, target = staging / "sources", staging / "model.gguf"
    target.unlink(missing_ok=True)
    needed = _DEFAULT_PEAK_BYTES - sum(file.stat().st_size for file in sources.glob("*.safetensors"))
    if (free := shutil.disk_usage(staging).free) < needed:
        raise OSError(f"it needs {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB is free")
    for name in SOURCES:
        hf_hub_download(REPOSITORY, name, revision=REVISION, local_dir=sources, tqdm_class=_Progress)
    convert(sources, target, _Progress)
    shutil.rmtree(sources)


def _download_gguf(spec: str, staging: Path) -> None:
    repository, _, choice = spec.partition(":")
    models: dict[str, list[str]] = {}  # a large model comes in several files
    for file in list_repo_files(repository):
        if file.endswith(".gguf") and "mmproj" not in file:  # a projector is no model on its own
            models.setdefault(_SHARD.sub("", file), []).append(file)
    if not models:
        raise ConfigError(f"{repository} has no GGUF file. Name a repository that has, often NAME-GGUF.")

    wanted = _SHARD.sub("", choice) or ("" if len(models) == 1 else _USUAL_QUANTISATION)
    ending = re.compile(rf"(^|[-_./]){re.escape(wanted)}$", re.IGNORECASE)
    matches = [name for name in models if not wanted or ending.search(name)]
    if not matches:
        raise ConfigError(
            f"{repository} has no {wanted}. Write `local:{repository}:CHOICE`, "
            f"with one of: {', '.join(models)}."
        )
    for file in models[min(matches, key=len)]:
        hf_hub_download(repository, file, local_dir=staging, tqdm_class=_Progress)
