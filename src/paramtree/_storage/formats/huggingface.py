"""Folders in Hugging Face's style: which file holds the weights, and shard indexes."""

import json
import os
import re
from collections.abc import Callable, Sequence
from pathlib import PureWindowsPath
from typing import NamedTuple

from paramtree._base.errors import MissingFileError
from paramtree._base.messages import printable, shorten, some
from paramtree._storage.archive import Archive, join_archives, refusal
from paramtree._storage.places import Place

# A variant, such as fp16, stands before the last suffix. Older diffusers put it before "index".
_INDEX = re.compile(r"(.+)(\.safetensors|\.msgpack)(\.[^.]+)?\.index(\.[^.]+)?\.json", re.I)
_SHARD = re.compile(r"-[0-9]{5}-of-[0-9]{5}")
_STEMS, _ADAPTER = ("model", "flax_model"), "adapter_model"


class _Weights(NamedTuple):
    name: str
    stem: str
    variant: str
    is_index: bool
    is_shard: bool


def is_index(name: str) -> bool:
    return bool(_INDEX.fullmatch(name))


def is_main_file(name: str) -> bool:
    """Whether a folder with this file is a model, whatever else it holds."""
    return name == "model.safetensors" or is_index(name)


def weights_file(folder: Place, names: Sequence[str], suffix: str) -> Place | None:
    """The file of `folder` that transformers or diffusers would open, if it has any of `suffix`."""
    found = [weights for name in names if (weights := _parse(name, suffix))]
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
    plain = {weights.stem for weights in found if not weights.variant}
    found = [weights for weights in found if not weights.variant or weights.stem not in plain]
    if len({(weights.stem, weights.variant) for weights in found}) > 1:
        whole = [weights for weights in found if not weights.variant and not weights.is_shard]
        usual = [weights for weights in whole if weights.stem in _STEMS]
        found = usual or [weights for weights in whole if weights.is_index] or found
    whole = [weights for weights in found if not weights.is_shard]
    if not whole or len({(weights.stem, weights.variant) for weights in found}) > 1:
        raise refusal(
            folder,
            f"it holds {some([weights.name for weights in whole or found])}, and no index says "
            "how they belong together. Name one file.",
        )
    # transformers takes a single file before an index, which an earlier save may have left
    # behind. diffusers takes the index.
    choose = min if whole[0].stem in _STEMS else max
    return choose(whole, key=lambda weights: weights.is_index).name


def _parse(name: str, suffix: str) -> _Weights | None:
    index = _INDEX.fullmatch(name)
    is_weights = index[2].lower() == suffix if index else name.lower().endswith(suffix)
    if not is_weights or name.startswith("._"):  # macOS keeps a file's attributes in "._name".
        return None
    base = index[1] + (index[3] or index[4] or "") if index else name[: -len(suffix)]
    stem, _, variant = _SHARD.sub("", base).partition(".")
    if not variant[:1].isalpha():  # As in "model.1000" or "v1.5", which are no variants.
        stem, variant = _SHARD.sub("", base), ""
    return _Weights(name, stem, variant, bool(index), bool(_SHARD.search(base)))


def _named_in_config(folder: Place, found: Sequence[_Weights]) -> str:
    config, choices = folder / "config.json", [file.name for file in found if not file.is_shard]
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


def read_index(index: Place, open_shard: Callable[[Place], Archive]) -> Archive:
    try:
        listed = dict(json.loads(index.read_bytes())["weight_map"])
        files = sorted({os.fspath(name) for name in listed.values()})
    except (ValueError, KeyError, TypeError):
        raise refusal(
            index, "it is no shard index: that is JSON, with a 'weight_map' from tensor to file."
        ) from None
    parts = []
    for name in files:
        _check_inside(index, name)
        if is_index(name):
            raise refusal(index, f"it names '{shorten(name)}', which is no shard.")
        if not (index.parent / name).is_file():
            raise MissingFileError(
                f"Cannot load '{printable(index)}': its shard '{shorten(name)}' is missing. "
                "Download that too."
            )
        shard = open_shard(index.parent / name)
        parts += [
            (path, shard, path)
            for path, entry in shard.entries.items()
            if listed.get(entry.name, name) == name
        ]
    if absent := sorted(listed.keys() - {shard.entries[path].name for _, shard, path in parts}):
        raise refusal(
            index, f"its shards lack tensors that it lists: {some(absent)}. Download them again."
        )
    return join_archives(index, parts)
