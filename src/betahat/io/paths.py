"""List the files of a glob or a directory. `os.path` is used where `Path` would raise for an invalid name."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import filterfalse
from pathlib import Path
from typing import NamedTuple

from betahat.errors import BetahatError
from betahat.io.formats.detection import has_data_suffix
from betahat.io.hive import parse_partition_keys
from betahat.io.remote import is_s3_object, is_s3_url, is_url, list_s3_objects
from betahat.io.table_formats import check_not_in_table, check_s3_not_in_table

_WILDCARD = re.compile(r"[*?[]")


class FileListing(NamedTuple):
    root: str
    """The directory, or the part of the glob before its first wildcard, with a trailing separator."""
    paths: Sequence[str]
    """Sorted by name. Each starts with `root`."""
    is_directory: bool
    skipped: Sequence[str] = ()
    """Paths that may hold rows, each with the reason that it is excluded."""


def expand_user_path(path: str) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111


def list_files(path: str) -> FileListing | None:
    """List the files of a directory or a glob, local or on S3. Return None if `path` is neither."""
    if is_url(path):
        return _list_s3_files(path) if is_s3_url(path) else None
    if (listing := _list_local_files(path)) is not None:
        check_not_in_table(listing.paths)
    return listing


def _list_local_files(path: str) -> FileListing | None:
    expanded_path = expand_user_path(path)
    if path and os.path.isdir(expanded_path):  # noqa: PTH112
        root = os.path.join(expanded_path, "")  # noqa: PTH118
        return _exclude_aliases(_exclude_hidden(root, _walk_directory(root, ())))
    if not _WILDCARD.search(path) or os.path.exists(expanded_path):  # noqa: PTH110
        return None
    matches = glob.iglob(str(expanded_path), recursive=True)  # noqa: PTH207
    paths = sorted(set(filterfalse(os.path.isdir, matches)))
    return _exclude_aliases(FileListing(_get_glob_root(str(expanded_path)), paths, is_directory=False))


def _list_s3_files(url: str) -> FileListing | None:
    is_glob = bool(_WILDCARD.search(url))
    if not is_glob and is_s3_object(url):
        return None
    root = _get_glob_root(url) if is_glob else url.rstrip("/") + "/"
    objects = [path for path in list_s3_objects(root) if path.startswith(root)]
    # Consoles and Hadoop represent a directory by an empty object.
    directories = {path[: match.start()] for path in objects for match in re.finditer("/", path)}
    paths = sorted(path for path in objects if path.removesuffix("_$folder$") not in directories)
    if is_glob:
        pattern = re.compile(glob.translate(url.removeprefix(root), recursive=True, seps="/"))
        matches = [path for path in paths if pattern.match(path.removeprefix(root))]
        listing = FileListing(root, matches, is_directory=False)
    else:
        listing = _exclude_hidden(root, paths)
    check_s3_not_in_table(root, listing.paths, paths)
    return listing


def _get_glob_root(pattern: str) -> str:
    prefix, *_ = _WILDCARD.split(pattern, maxsplit=1)
    last_separator = max(prefix.rfind("/"), prefix.rfind(os.sep))
    return prefix[: last_separator + 1]


def _walk_directory(directory: str, ancestors: Sequence[str]) -> Iterator[str]:
    """Follows symbolic links, except those to an ancestor, which form a cycle. Dot directories are not entered."""
    if os.path.islink(directory):  # noqa: PTH114
        target = Path(directory).resolve()
        if any(Path(ancestor).resolve().is_relative_to(target) for ancestor in ancestors):
            return
    try:
        entries = [(entry, entry.is_dir()) for entry in os.scandir(directory)]
    except OSError as error:
        raise BetahatError(f"Cannot open {error.filename!r}: {error.strerror}.") from error
    for entry, is_directory in entries:
        if not is_directory:
            yield entry.path
        elif not entry.name.startswith("."):
            yield from _walk_directory(entry.path, [*ancestors, directory])


def _exclude_hidden(root: str, paths: Iterable[str]) -> FileListing:
    """Names that start with . or _ hold metadata or unfinished output. A directory such as _id=1 is a partition."""
    visible = []
    skipped = []
    for path in sorted(paths):
        relative = Path(path.removeprefix(root))
        directories = [name for name in relative.parent.parts if "=" not in name]
        if not any(name.startswith((".", "_")) for name in [*directories, relative.name]):
            visible.append(path)
        elif has_data_suffix(path) and not relative.name.startswith("._"):  # macOS writes ._NAME beside NAME
            skipped.append(f"{path!r} (a name that starts with . or _)")
    return FileListing(root, visible, is_directory=True, skipped=skipped)


def _exclude_aliases(listing: FileListing) -> FileListing:
    """A file that symbolic links list twice is read once, unless each path gives it other partition keys."""
    targets = {path: os.path.realpath(path) for path in listing.paths}
    if len(set(targets.values())) == len(targets):
        return listing
    root = Path(listing.root).resolve()

    def is_link(path: str) -> bool:
        return targets[path] != str(root / path.removeprefix(listing.root))

    keys_by_target: dict[str, list[dict[str, str | None]]] = {}
    aliases = set()
    for path in sorted(listing.paths, key=is_link):
        keys = parse_partition_keys(path.removeprefix(listing.root))
        earlier_keys = keys_by_target.setdefault(targets[path], [])
        if any(keys == other_keys or keys.keys() != other_keys.keys() for other_keys in earlier_keys):
            aliases.add(path)
        earlier_keys.append(keys)
    return listing._replace(
        paths=[path for path in listing.paths if path not in aliases],
        skipped=[*listing.skipped, *(f"{path!r} (a link to a file that is read)" for path in sorted(aliases))],
    )
