"""NumPy's `.npz`, read without ever unpickling."""

import math
import zipfile
from collections.abc import Iterator
from io import BufferedReader

import jax.numpy as jnp
from numpy.lib import format as npy

from paramtree._base.arrays import HostArray
from paramtree._base.messages import shorten
from paramtree._storage import places
from paramtree._storage.archive import (
    NATIVE,
    Archive,
    Entry,
    Wanted,
    dots_to_path,
    foreign_entry,
    unreadable,
)
from paramtree._storage.refusals import refusal

PICKLE = (
    "it is a pickle, as PyTorch's .pt and .bin files are, and opening one can run any code. Get "
    "the weights as .safetensors, or convert a file that you trust with "
    "safetensors.torch.save_file."
)


def read(file: object, stream: BufferedReader) -> Archive:
    try:
        bundle = zipfile.ZipFile(stream)
    except zipfile.BadZipFile as error:
        raise refusal(
            file, f"it is a truncated or damaged zip file ({shorten(error, 200)}). Get it again."
        ) from None
    if any(name.endswith(".pkl") for name in bundle.namelist()):
        raise refusal(file, PICKLE)
    found = [(_entry(bundle, member), member) for member in bundle.infolist()]
    by_path = {dots_to_path(entry.name): (entry, member) for entry, member in found}

    def arrays(wanted: Wanted) -> Iterator[HostArray]:
        for path in wanted:
            entry, member = by_path[path]
            start = member.header_offset
            places.announce(stream, start, start + member.compress_size)
            with bundle.open(member) as part:
                array = npy.read_array(part, allow_pickle=False)
                # zipfile verifies the checksum only at the end of a member. With a damaged header,
                # NumPy may stop before that.
                if part.read(1):
                    raise refusal(file, f"'{shorten(entry.name)}' is damaged. Get it again.")
            yield array.view(entry.dtype) if array.dtype.kind == "V" else array

    return Archive(file, [(dots_to_path(entry.name), entry) for entry, _ in found], arrays)


def _entry(bundle: zipfile.ZipFile, member: zipfile.ZipInfo) -> Entry:
    name = member.filename.removesuffix(".npy")
    with bundle.open(member) as part:
        try:
            if npy.read_magic(part) == (1, 0):
                shape, _, dtype = npy.read_array_header_1_0(part)
            else:
                shape, _, dtype = npy.read_array_header_2_0(part)
        except ValueError as error:
            return unreadable(name, f"is no array that NumPy can read ({shorten(error)}).")
    # NumPy writes JAX's own dtypes as raw bytes, and only bfloat16 has two of them.
    if dtype == "V2":
        dtype = jnp.dtype(jnp.bfloat16)
    if dtype == "V1":
        return unreadable(name, "holds raw bytes: an .npz does not record which 8-bit type.")
    if dtype.hasobject:
        return unreadable(name, "holds Python objects, which only unpickling would read.")
    if dtype.name not in (*NATIVE.values(), "complex128"):
        return unreadable(name, f"holds {shorten(dtype)} data, not numbers.")
    if math.prod(shape) * dtype.itemsize > member.file_size:
        return unreadable(name, "has a header that claims more than the file holds.")
    return foreign_entry(name, shape, dtype if dtype.isnative else dtype.newbyteorder("="))
