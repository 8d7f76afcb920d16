"""Folders in Hugging Face's style: which file holds the weights, and shard indexes."""

import json
import os
import re
import uuid
from collections.abc import Callable, Sequence
from operator import attrgetter
from pathlib import PureWindowsPath
from typing import NamedTuple

from paramtree._base.errors import MissingFileError
from paramtree._base.messages import printable, shorten, some
from paramtree._storage.archive import Archive, Part, join_archives
from paramtree._storage.manifest import crc32
from paramtree._storage.places import Place
from paramtree._storage.refusals import refusal

# A variant, such as fp16, stands before the last suffix. Older diffusers put it before "index".
_INDEX = re.compile(
    r"(?P<stem>.+)(?P<suffix>\.safetensors|\.msgpack)"
    r"(?P<old_variant>\.[^.]+)?\.index(?P<variant>\.[^.]+)?\.json",
    re.IGNORECASE,
)
# Our shards have the mark of their save before their number.
_SHARD = re.compile(r"(?P<mark>-pt[0-9a-f]{10})?-[0-9]{5,}-of-[0-9]{5,}")
_STEMS = ("model", "flax_model")  # The names that transformers gives its weights.
_ADAPTER = "adapter_model"


class _Weights(NamedTuple):
    name: str
    stem: str
    variant: str
    is_index: bool
    is_shard: bool


def is_index(name: str, suffix: str = "") -> bool:
    """Whether this names an index of shards with `suffix`, or of any."""
    found = _INDEX.fullmatch(name)
    return found is not None and suffix in ("", found["suffix"].lower())


def base_name(name: str) -> str:
    """What a model's file, its index and its shards have in common, such as `model.fp16`."""
    if index := _INDEX.fullmatch(name):
        return index["stem"] + (index["old_variant"] or index["variant"] or "")
    without_suffix, _, _ = name.rpartition(".")
    return _SHARD.sub("", without_suffix)


def index_names(base: str) -> list[str]:
    """The names that the index of these safetensors shards may have."""
    names = [f"{base}.safetensors.index.json"]
    stem, _, variant = base.rpartition(".")
    if stem:
        names.append(f"{stem}.safetensors.index.{variant}.json")
        names.append(f"{stem}.safetensors.{variant}.index.json")
    return names


def new_mark() -> str:
    """What sets the names of one save's shards apart from those of any other."""
    return f"pt{uuid.uuid4().hex[:10]}"


def shard_names(base: str, mark: str, count: int) -> list[str]:
    return [f"{base}-{mark}-{n:05d}-of-{count:05d}.safetensors" for n in range(1, count + 1)]


def is_shard(name: str, base: str, *, only_ours: bool = False) -> bool:
    found = re.fullmatch(f"{re.escape(base)}{_SHARD.pattern}\\.safetensors", name)
    if found is None:
        return False
    return found["mark"] is not None or not only_ours


def is_main_file(name: str) -> bool:
    """Whether a folder with this file is a model, whatever else it holds."""
    return name == "model.safetensors" or is_index(name)


def weights_file(folder: Place, names: Sequence[str], suffix: str) -> Place | None:
    """The file of `folder` that transformers or diffusers would open, if it has any of `suffix`."""
    found = [_parse(name) for name in names if _holds_weights(name, suffix)]
    if not found:
        return None
    name = _named_in_config(folder, found) or _usual_choice(folder, found)
    adapters = [file for file in names if file.startswith(_ADAPTER)]
    if adapters and not name.startswith(_ADAPTER):
        raise refusal(
            folder,
            f"it holds a PEFT adapter, which the weights beside it may lack. Name one file: "
            f"'{shorten(name)}' for the model, or '{shorten(adapters[-1])}' for the adapter.",
        )
    return folder / name


def _usual_choice(folder: Place, found: Sequence[_Weights]) -> str:
    # A variant such as fp16 counts only where the folder lacks the plain model.
    plain = {weights.stem for weights in found if not weights.variant}
    found = [weights for weights in found if not weights.variant or weights.stem not in plain]
    if _are_several_models(found):
        whole = [weights for weights in found if not weights.variant and not weights.is_shard]
        usual = [weights for weights in whole if weights.stem in _STEMS]
        indexes = [weights for weights in whole if weights.is_index]
        found = usual or indexes or found
    whole = [weights for weights in found if not weights.is_shard]
    if not whole or _are_several_models(found):
        raise refusal(
            folder,
            f"it holds {some([weights.name for weights in whole or found])}, and no index says "
            "how they belong together. Name one file.",
        )
    # transformers takes a single file before an index, which an earlier save may have left
    # behind. diffusers takes the index.
    if whole[0].stem in _STEMS:
        return min(whole, key=attrgetter("is_index")).name
    return max(whole, key=attrgetter("is_index")).name


def _are_several_models(found: Sequence[_Weights]) -> bool:
    return len({(weights.stem, weights.variant) for weights in found}) > 1


def _holds_weights(name: str, suffix: str) -> bool:
    if name.startswith("._"):  # macOS keeps a file's attributes in "._name".
        return False
    return is_index(name, suffix) or name.lower().endswith(suffix)


def _parse(name: str) -> _Weights:
    stem, _, variant = base_name(name).partition(".")
    if not variant[:1].isalpha():  # As in "model.1000" or "v1.5", which are no variants.
        stem = base_name(name)
        variant = ""
    return _Weights(name, stem, variant, is_index(name), is_shard=bool(_SHARD.search(name)))


def _named_in_config(folder: Place, found: Sequence[_Weights]) -> str:
    """The file that the folder's config.json chooses, or an empty string."""
    config = folder / "config.json"
    choices = [file.name for file in found if not file.is_shard]
    try:
        named = str(json.loads(config.read_bytes())["transformers_weights"] or "")
    except (FileNotFoundError, KeyError, TypeError):
        return ""
    except ValueError as error:
        if len(choices) < 2:
            return ""
        raise refusal(
            folder,
            f"its config.json, which may choose among {some(choices)}, is no JSON "
            f"({shorten(error)}). Repair it, or name one file.",
        ) from None
    if named:
        _check_inside(config, named)
    return named


def _check_inside(file: Place, name: str) -> None:
    # Judged by the name alone: in Hugging Face's cache every file is a link to elsewhere.
    place = PureWindowsPath(name)
    if place.anchor or ".." in place.parts or not place.parts:
        raise refusal(file, f"it names '{shorten(name)}', which is outside its folder.")


def weight_map(index: Place, text: bytes) -> dict[str, str]:
    """From each tensor's name to that of its shard."""
    try:
        return {name: os.fspath(file) for name, file in json.loads(text)["weight_map"].items()}
    except (ValueError, KeyError, TypeError, AttributeError):
        raise refusal(
            index, "it is no shard index: that is JSON, with a 'weight_map' from tensor to file."
        ) from None


def read_index(index: Place, text: bytes, open_shard: Callable[[Place], Archive]) -> Archive:
    listed = weight_map(index, text)
    shards = []
    parts: list[Part] = []
    for name in sorted(set(listed.values())):
        _check_inside(index, name)
        if is_index(name):
            raise refusal(index, f"it names '{shorten(name)}', which is no shard.")
        if not (index.parent / name).is_file():
            raise MissingFileError(
                f"Cannot load '{printable(index)}': its shard '{shorten(name)}' is missing. "
                "Download that too."
            )
        shard = open_shard(index.parent / name)
        shards.append(shard)
        # A tensor that stands in several shards is taken from the one that the index names.
        parts += [
            Part(path, shard, path)
            for path, entry in shard.entries.items()
            if listed.get(entry.name, name) == name
        ]
    if absent := sorted(listed.keys() - {part.entry.name for part in parts}):
        raise refusal(
            index, f"its shards lack tensors that it lists: {some(absent)}. Download them again."
        )
    if not shards or not shards[0].extras.is_whole:
        return join_archives(index, parts)
    # Of our shards, the first has what the tree holds beside its arrays.
    first = shards[0]
    checksum = crc32(" ".join(shard.checksum for shard in shards).encode())
    return join_archives(index, parts, first.metadata, first.extras, str(checksum))
