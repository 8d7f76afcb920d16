"""NumPy's `.npz`, read without ever unpickling."""

import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import Any

from numpy.lib import format as npy

from paramtree._storage.archive import NATIVE, Archive, foreign_entry, refusal
from paramtree._tree.errors import ParamtreeError, shorten

PICKLE = (
    "it is a pickle, as PyTorch's .pt and .bin files are, and opening one can run any code. Get "
    "the weights as .safetensors, or convert a file that you trust with "
    "safetensors.torch.save_file."
)


def read(file: Path, stream: BufferedReader) -> Archive:
    entries = []
    with _damage(file):
        bundle = zipfile.ZipFile(stream)
        if any(name.endswith(".pkl") for name in bundle.namelist()):
            raise refusal(file, PICKLE)
        for member in bundle.infolist():
            name = member.filename.removesuffix(".npy")
            with bundle.open(member) as part:
                first = npy.read_magic(part) == (1, 0)
                shape, _, dtype = (
                    npy.read_array_header_1_0 if first else npy.read_array_header_2_0
                )(part)
            if dtype.hasobject:
                raise refusal(
                    file,
                    f"'{shorten(name)}' holds Python objects, which only unpickling would read. "
                    "Save plain arrays.",
                )
            if dtype.name not in (*NATIVE.values(), "complex128"):
                raise refusal(
                    file,
                    f"'{shorten(name)}' holds {dtype} data, not numbers. Save it without that "
                    "array.",
                )
            if math.prod(shape) * dtype.itemsize > member.file_size:
                raise refusal(
                    file, f"the header of '{shorten(name)}' claims more than the file holds."
                )
            entries.append(foreign_entry(name, shape, dtype.newbyteorder("=")))
    members = dict(zip((path for path, _ in entries), bundle.infolist(), strict=True))

    def arrays(wanted: Mapping[str, Any]) -> Iterator[Any]:
        for path in wanted:
            with _damage(file), bundle.open(members[path]) as part:
                array = npy.read_array(part, allow_pickle=False)
            yield array

    return Archive(file, entries, arrays)


@contextmanager
def _damage(file: Path) -> Iterator[None]:
    try:
        yield
    except ParamtreeError:
        raise
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, RuntimeError) as error:
        raise refusal(
            file, f"it is a truncated or damaged zip file, or no .npz ({shorten(error, 200)})."
        ) from None
