"""Reads tensors from .npy, .npz and .safetensors files as memory maps, and writes them whole or not at all."""

import json
import os
import secrets
import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from normd.wire.dtypes import DTYPES, Array, TensorType, numpy_dtype
from normd.wire.errors import InvalidArgumentError

SUFFIXES = (".npy", ".npz", ".safetensors")
_CODES = dict(zip(("F16", "BF16", "F32", "F64", "I8", "U8", "I32"), DTYPES, strict=True))  # safetensors' dtypes
_LENGTH = struct.Struct("<Q")
_DAMAGE = (ValueError, EOFError, KeyError, TypeError, struct.error, zipfile.BadZipFile, zlib.error)


def split_name(argument: str) -> tuple[Path, str | None]:
    """FILE or FILE:NAME."""
    for suffix in SUFFIXES:
        path, found, name = argument.partition(f"{suffix}:")
        if found and not Path(argument).exists():
            return Path(path + suffix), name
    return Path(argument), None


@contextmanager
def _reading(path: Path) -> Iterator[str]:
    """Gives a file's suffix, and turns whatever is wrong with it into one line."""
    if path.suffix.lower() not in SUFFIXES:
        raise InvalidArgumentError(
            f"{path} must be one of {', '.join(SUFFIXES)}; pickles, such as .pt, are never loaded"
        )
    try:
        yield path.suffix.lower()
    except InvalidArgumentError:
        raise
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {path}: {error.strerror}") from None
    except _DAMAGE as error:
        raise InvalidArgumentError(f"{path} is truncated, or is not a {path.suffix} file of numbers: {error}") from None


def names_in(path: Path) -> list[str]:
    with _reading(path) as suffix:
        if suffix == ".npz":
            with zipfile.ZipFile(path) as archive:
                return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        return [] if suffix == ".npy" else list(_safetensors_header(path)[0])


def read_tensor(argument: str) -> Array:
    path, name = split_name(argument)
    names = names_in(path)
    with _reading(path) as suffix:
        if suffix == ".npy" and name is None:
            return _map_npy(path)
        name = names[0] if name is None and len(names) == 1 else name
        if name not in names:
            listing = ", ".join(map(repr, names[:20])) + ", ..." * (len(names) > 20)
            raise InvalidArgumentError(
                f"{path} has {len(names)} named tensors; pick one as {path}:NAME from [{listing}]"
            )
        if suffix == ".safetensors":
            return _map_safetensor(path, name)
        # Unpacked to a file, which its mapping keeps, so that it need not fit in memory.
        with (
            zipfile.ZipFile(path) as archive,
            archive.open(f"{name}.npy") as member,
            tempfile.NamedTemporaryFile() as copy,
        ):
            shutil.copyfileobj(member, copy, 1 << 20)
            copy.flush()
            return _map_npy(Path(copy.name))


def _map_npy(path: Path) -> Array:
    array: Array = np.lib.format.open_memmap(path, "r")  # which refuses Python objects
    return array.view(numpy_dtype("bfloat16")) if array.dtype == np.dtype("V2") else array  # as NumPy saves bfloat16


def _safetensors_header(path: Path) -> tuple[dict[str, Any], int]:
    with path.open("rb") as file:
        (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
        header = dict(json.loads(file.read(min(length, 100_000_000))))
    header.pop("__metadata__", None)
    return header, _LENGTH.size + length


def _map_safetensor(path: Path, name: str) -> Array:
    header, data_start = _safetensors_header(path)
    entry = header[name]
    if entry["dtype"] not in _CODES:
        raise InvalidArgumentError(
            f"{name!r} in {path} has dtype {entry['dtype']}; it must be one of {', '.join(_CODES)}"
        )
    tensor, (start, stop) = TensorType(tuple(entry["shape"]), _CODES[entry["dtype"]]), entry["data_offsets"]
    if start < 0 or stop - start != tensor.nbytes or data_start + stop > path.stat().st_size:
        raise ValueError(f"{name!r} does not have its {tensor.nbytes} bytes")
    return tensor.view(np.memmap(path, mode="r"), data_start + start)


def check_output(path: Path, count: int) -> None:
    allowed = SUFFIXES[count > 1 :]
    if path.suffix.lower() not in allowed:
        raise InvalidArgumentError(
            f"the output is {path}; for {count} tensor{'s' * (count > 1)} it must be one of {', '.join(allowed)}"
        )


@contextmanager
def writing(path: Path, tensors: Mapping[str, TensorType]) -> Iterator[dict[str, IO[bytes]]]:
    """Gives a file to which to write each tensor's bytes, in order. `path` is replaced only once all are written."""
    suffix, (first, *others), target = path.suffix.lower(), tensors, path.resolve()
    draft = target.with_name(f".normd-{secrets.token_hex(8)}")
    try:
        with ExitStack() as stack, draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            spools = {name: stack.enter_context(tempfile.TemporaryFile(dir=target.parent)) for name in others}
            with ExitStack() as container:
                archive = container.enter_context(zipfile.ZipFile(file, "w")) if suffix == ".npz" else None
                if suffix == ".safetensors":
                    _write_safetensors_header(file, tensors)
                for name, tensor in tensors.items():
                    with ExitStack() as member:
                        sink = (
                            member.enter_context(archive.open(f"{name}.npy", "w", force_zip64=True))
                            if archive
                            else file
                        )
                        if suffix != ".safetensors":
                            header = {
                                "descr": numpy_dtype(tensor.dtype).str,
                                "fortran_order": False,
                                "shape": tensor.shape,
                            }
                            np.lib.format.write_array_header_1_0(sink, header)
                        if name == first:
                            yield {first: sink, **spools}
                        else:
                            spools[name].seek(0)
                            shutil.copyfileobj(spools[name], sink, 1 << 20)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise InvalidArgumentError(f"cannot write {path}: {error.strerror}") from None
    finally:
        draft.unlink(missing_ok=True)


def _write_safetensors_header(file: IO[bytes], tensors: Mapping[str, TensorType]) -> None:
    codes, entries, start = {name: code for code, name in _CODES.items()}, {}, 0
    for name, tensor in tensors.items():
        entries[name] = {
            "dtype": codes[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": [start, start + tensor.nbytes],
        }
        start += tensor.nbytes
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    file.write(_LENGTH.pack(len(header)) + header)
