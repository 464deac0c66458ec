"""A run directory with atomic commits and a history of replaced versions.

New files are first written under `state/pending`. A commit copies the current version into `history`, gathers the new
files in `state/staged`, renames that to `state/complete`, and only then moves them to their final paths. A crash
therefore leaves either the previous version, or a complete commit that is applied when the directory is next opened.
If a file cannot be replaced, as when Excel has it open, the moves so far are undone.
"""

import filecmp
import json
import os
import shutil
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from napari_noisyseg.atomic import remove_path, write_atomically
from napari_noisyseg.digests import compute_digest
from napari_noisyseg.errors import NoisysegError, RunInterruptedError
from napari_noisyseg.project.paths import is_present, list_directory, read_if_present, to_extended_path
from napari_noisyseg.project.storage.manifest import Manifest, read_manifest
from napari_noisyseg.slides.discovery import MANIFEST_FILE_NAME, is_run_directory

MODEL_FILE, SUMMARY_FILE, REPORT_FILE, WORKBOOK_FILE = "model.safetensors", "summary.csv", "report.html", "results.xlsx"
ANNOTATIONS_DIRECTORY, STATE_DIRECTORY = "annotations", "state"
HISTORY_DIRECTORY, SAMPLES_DIRECTORY = "history", "samples"
APPLIED_MODEL_FILE = f"{STATE_DIRECTORY}/applied.safetensors"
TRAINING_DIGESTS_FILE = f"{STATE_DIRECTORY}/training.json"
SUPPLIED_DIRECTORY = f"{STATE_DIRECTORY}/supplied"
_STAGED_DIRECTORY, _COMPLETE_DIRECTORY = f"{STATE_DIRECTORY}/staged", f"{STATE_DIRECTORY}/complete"
_REPLACED_DIRECTORY = f"{STATE_DIRECTORY}/replaced"
_LOCK_FILE, _OBSOLETE_FILE = f"{STATE_DIRECTORY}/lock", "obsolete.json"
_HARD_LINKED_PREFIXES = ("masks/", "images/")
"""These large files are archived as hard links, where the file system supports them, to save space."""


def get_result_file_name(stem: str) -> str:
    """Return the result record's path in a run directory, for the image with `stem`."""
    return f"{STATE_DIRECTORY}/{compute_digest(stem)}.json"


class RunDirectory:
    """The run at `root`. A file's name is its POSIX path relative to `root`."""

    def __init__(self, root: Path) -> None:
        self.root = root.absolute()
        self.pending_directory = self.root / STATE_DIRECTORY / "pending"
        # A file's path is up to 43 characters longer in the history than in the run.
        self._history_directory = to_extended_path(self.root / HISTORY_DIRECTORY)
        for path in (root, *root.parents):
            if path.exists() and not path.is_dir():
                raise NoisysegError(f"{path} is a file. Results need a folder.")
        if is_present(self.root / _COMPLETE_DIRECTORY):
            with self._acquire_lock():
                self._finish_commit()
        self.reload()

    def _compute_revision(self) -> str:
        """Return a digest that changes with the manifest, and with every annotation file and result record."""
        paths = [path for path in list_directory(self.root / STATE_DIRECTORY) if path.suffix == ".json"]
        paths += [*_iter_files(self.root / ANNOTATIONS_DIRECTORY), *_iter_files(self.root / SUPPLIED_DIRECTORY)]
        statuses = {path.relative_to(self.root).as_posix(): path.lstat() for path in paths if path.name[0] != "."}
        files = {name: (status.st_size, status.st_mtime_ns, status.st_ino) for name, status in statuses.items()}
        return compute_digest((read_if_present(self.root / MANIFEST_FILE_NAME) or b"").decode("latin-1"), files)

    def reload(self) -> None:
        """Update `revision` and then `manifest`, so that a concurrent commit can only make `revision` out of date."""
        self.revision = self._compute_revision()
        self.manifest = read_manifest(self.root / MANIFEST_FILE_NAME) if is_run_directory(self.root) else Manifest()

    @property
    def is_new(self) -> bool:
        """Whether no run has finished here."""
        return not self.manifest.images

    def _acquire_lock(self) -> AbstractContextManager[object]:
        """Acquire a lock that the operating system releases when this process ends for any reason."""
        try:
            return FileLock(self.root / _LOCK_FILE, timeout=0, thread_local=False).acquire()
        except Timeout:
            raise NoisysegError(f"Another run is writing to {self.root}. Wait for it, or use another folder.") from None

    @contextmanager
    def lock_for_writing(self, output_names: Sequence[str] = (), input_paths: Sequence[Path] = ()) -> Iterator[None]:
        """Hold the lock. Raise if it is taken, or if `output_names` would overwrite `input_paths` or a user's file."""
        state = self.root / STATE_DIRECTORY
        if not (state / "lock").exists():
            is_foreign = state.is_file() or (state.is_dir() and any(path.name != "lock" for path in state.iterdir()))
            self._check_overwrites([*output_names, STATE_DIRECTORY] if is_foreign else output_names, input_paths)
        with self._acquire_lock():
            self._finish_commit()
            self.reload()
            self._check_overwrites(output_names, input_paths)
            if self.is_new:
                # Release names that were reserved but never written, so that a user's later file there is protected.
                existing = {name for name in self.manifest.written_files if os.path.lexists(self.root / name)}
                reserved = sorted({STATE_DIRECTORY, *existing, *output_names})
                self.manifest = self.manifest.replace_fields(written_files=reserved)
                self.manifest.write(self.root / MANIFEST_FILE_NAME)
                self.reload()
            yield

    def _check_overwrites(self, names: Iterable[str], input_paths: Iterable[Path] = ()) -> None:
        protected_paths = {ancestor for path in input_paths for ancestor in (path.resolve(), *path.resolve().parents)}
        written_names, names = set(self.manifest.written_files), list(names)
        written_names |= self._find_aliases(names, written_names)
        for name in names:
            if not os.path.lexists(path := self.root / name):
                continue
            if path.resolve() in protected_paths:
                raise NoisysegError(f"{path} is an input of this run and would be overwritten. Use another folder.")
            if name not in written_names and not name.startswith((f"{STATE_DIRECTORY}/", f"{ANNOTATIONS_DIRECTORY}/")):
                raise NoisysegError(f"{path} was not written by a run and would be overwritten. Use another folder.")

    def _find_aliases(self, names: Collection[str], known_names: Set[str]) -> set[str]:
        """Return the `names` that a file system which ignores case resolves to another of `known_names`."""
        paths = {_normalise_name(name): self.root / name for name in known_names - set(names)}
        pairs = ((name, paths.get(_normalise_name(name))) for name in names)
        return {
            name
            for name, path in pairs
            if path and is_present(path) and is_present(self.root / name) and path.samefile(self.root / name)
        }

    def get_output_directory(self, names: Iterable[str]) -> Path:
        """Return where to write `names`: `root` in a first run that replaces nothing, and else `pending_directory`."""
        is_direct = self.is_new and not any((self.root / name).exists() for name in names)
        return self.root if is_direct else self.pending_directory

    def _list_current_names(self) -> set[str]:
        paths = [p for p in list_directory(self.root / STATE_DIRECTORY) if p.suffix in (".json", ".safetensors")]
        paths += _iter_files(self.root / SUPPLIED_DIRECTORY)
        names = {*self.manifest.written_files, *(path.relative_to(self.root).as_posix() for path in paths)}
        return {name for name in names - {STATE_DIRECTORY, SAMPLES_DIRECTORY} if os.path.lexists(self.root / name)}

    def commit_files(self, files: Mapping[str, Path], *, removed_names: Iterable[str] = ()) -> None:
        """Make the run consist of `files`, which maps each name, including the manifest's, to its source path.

        `removed_names` are files that the user added, to be removed unless they are in `files`.
        """
        root, staged, complete = self.root, self.root / _STAGED_DIRECTORY, self.root / _COMPLETE_DIRECTORY
        # The lock stops neither an editor nor, on some network file systems, another computer.
        if self._compute_revision() != self.revision:
            raise RunInterruptedError(f"{root} changed while it was being saved, so nothing was written. Try again.")
        current = self._list_current_names() | {name for name in removed_names if is_present(root / name)}
        aliases = self._find_aliases(files, current)
        changed = {
            name: path for name, path in files.items() if name in aliases or not _has_same_content(path, root / name)
        }
        self._check_overwrites(set(changed) - {MANIFEST_FILE_NAME})
        current = (current | {name for name in files if is_present(root / name)}) - aliases
        obsolete = current - set(files)
        replaced, archive = obsolete | (current & set(changed)), None
        if any(not name.startswith(STATE_DIRECTORY) and name != MANIFEST_FILE_NAME for name in replaced):
            archive = self._archive_files(current)
        remove_path(staged)
        changed[MANIFEST_FILE_NAME] = files[MANIFEST_FILE_NAME]
        moves: list[tuple[Path, Path]] = []
        for name, path in changed.items():
            if path.is_relative_to(self.pending_directory):
                _move_path(path, staged / name, moves)
            else:
                (staged / name).parent.mkdir(parents=True, exist_ok=True)
                _copy_path(path, staged / name)
        (staged / _OBSOLETE_FILE).write_text(json.dumps(sorted(obsolete)), "utf-8")
        _move_path(staged, complete, moves)
        try:
            self._apply_commit(moves)
        except OSError as error:
            for source, target in reversed(moves):
                target.replace(source)
            for path in filter(None, (staged, root / _REPLACED_DIRECTORY, archive)):
                remove_path(path)
            raise RunInterruptedError(f"{_describe_failed_move(error)} Nothing was changed.") from error
        for path in (complete, root / _REPLACED_DIRECTORY, self.pending_directory):
            remove_path(path)
        self.reload()

    def _finish_commit(self) -> None:
        """Apply the commit that a crash interrupted, if there is one."""
        try:
            self._apply_commit([])
        except OSError as error:
            raise RunInterruptedError(_describe_failed_move(error)) from error
        for name in (_COMPLETE_DIRECTORY, _REPLACED_DIRECTORY):
            remove_path(self.root / name)

    def _apply_commit(self, moves: list[tuple[Path, Path]]) -> None:
        """Move a complete commit's files into `root`, the manifest last. It can be repeated after an interruption.

        Reversing the (source, target) pairs that it appends to `moves` restores the previous version.
        """
        root, complete, backup = self.root, self.root / _COMPLETE_DIRECTORY, self.root / _REPLACED_DIRECTORY
        if not is_present(complete / MANIFEST_FILE_NAME):
            return
        remove_path(backup)
        if obsolete_names := read_if_present(complete / _OBSOLETE_FILE):
            for name in json.loads(obsolete_names):
                if os.path.lexists(root / name) and (root / name).parent.resolve().is_relative_to(root.resolve()):
                    _move_path(root / name, backup / name, moves)
            # Where case is ignored, repeating these removals could remove a new file.
            _move_path(complete / _OBSOLETE_FILE, backup / _OBSOLETE_FILE, moves)
        names = {path.relative_to(complete).as_posix() for path in _iter_files(complete)}
        for name in [*sorted(names - {MANIFEST_FILE_NAME}), MANIFEST_FILE_NAME]:
            if (target := root / name).is_dir():
                _move_path(target, backup / name, moves)
            if has_backup := target.is_file():
                # The file stays at its path until it is replaced, so that a reader never finds it missing.
                (backup / name).parent.mkdir(parents=True, exist_ok=True)
                _copy_path(target, backup / name, hard_link=True)
            _move_path(complete / name, target, moves)
            if has_backup:
                moves.insert(-1, (target, backup / name))

    def _archive_files(self, names: Iterable[str]) -> Path:
        timestamp, history = f"{datetime.now():%Y-%m-%d %H.%M.%S}", self._history_directory
        candidates = (history / (timestamp if n == 1 else f"{timestamp} ({n:03})") for n in count(1))
        with write_atomically(path := next(path for path in candidates if not is_present(path))) as archive:
            for name in names:
                (archive / name).parent.mkdir(parents=True, exist_ok=True)
                _copy_path(self.root / name, archive / name, hard_link=name.startswith(_HARD_LINKED_PREFIXES))
        return path

    def list_versions(self) -> list[str]:
        """Return the archived versions, latest first. Each is named by the time at which it was replaced."""
        manifests = (path / MANIFEST_FILE_NAME for path in list_directory(self._history_directory))
        return [path.parent.name for path in manifests if path.parent.name[0].isdigit() and is_present(path)][::-1]

    def restore_version(self, version: str) -> None:
        """Archive the current version, and replace it with `version` from `list_versions`."""
        if version not in (versions := self.list_versions()):
            raise NoisysegError(f"{self.root.name} has no version {version!r}. It has: {', '.join(versions)}.")
        archive = self._history_directory / version
        with self.lock_for_writing():
            self.commit_files({path.relative_to(archive).as_posix(): path for path in _iter_files(archive)})

    def to_stored_path(self, path: Path) -> str:
        """Return `path` relative to `root`, or unchanged if it is on another drive."""
        return Path(os.path.relpath(path, self.root)).as_posix() if path.drive == self.root.drive else str(path)

    def resolve_stored_path(self, stored_path: str, absolute_path: str | None = None) -> Path:
        """Resolve `stored_path` against `root`, or return `absolute_path` if the run has moved without that file."""
        path = Path(os.path.normpath(self.root / stored_path))
        return Path(absolute_path) if absolute_path and not path.exists() else path


def _iter_files(directory: Path) -> Iterator[Path]:
    """Yield the files under `directory`, treating an OME-Zarr store as one file."""
    for path in list_directory(directory):
        yield from _iter_files(path) if path.is_dir() and path.suffix != ".zarr" else [path]


def _move_path(source: Path, target: Path, moves: list[tuple[Path, Path]]) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)
    moves.append((source, target))


def _describe_failed_move(error: OSError) -> str:
    name = Path(error.filename).name if error.filename else "A file"
    return f"{name} cannot be replaced ({error.strerror}). Close it in Excel or any other program, and try again."


def _normalise_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _has_same_content(first: Path, second: Path) -> bool:
    return first == second or (first.is_file() and second.is_file() and filecmp.cmp(first, second, shallow=False))


def _copy_path(source: Path, target: Path, *, hard_link: bool = False) -> None:
    if source.is_dir():
        shutil.copytree(source, target, copy_function=lambda a, b: _copy_path(Path(a), Path(b), hard_link=hard_link))
        return
    if hard_link:
        with suppress(OSError):  # FAT and some network file systems have no hard links.
            os.link(source, target)
            return
    shutil.copy2(source, target)
