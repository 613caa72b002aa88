"""A folder of text files, as passages that are short enough for a model to read whole."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from semantic_text_splitter import MarkdownSplitter


@dataclass(frozen=True)
class Passage:
    """Where a text lies. An index keeps only this, and reads the text again for a hit."""

    path: Path
    line: int
    start: int
    stop: int
    text_hash: int

    def read(self) -> str:
        text = read_text(self.path)[self.start : self.stop]
        if hash(text) != self.text_hash:
            raise ValueError("it has changed since it was indexed")
        return text


def read_text(path: Path) -> str:
    text = path.read_text("utf-8-sig")
    if "\0" in text:
        raise UnicodeError
    return text


def split_folder(
    folder: Path, count_tokens: Callable[[str], int], max_tokens: int
) -> dict[Passage, str]:
    """The passages of every file, with their texts. Cuts fall at the largest breaks that fit."""
    splitter = MarkdownSplitter.from_callback(count_tokens, max_tokens)
    passages = {}
    for path, whole in text_files(folder):
        line, previous = 1, 0
        for start, text in splitter.chunk_indices(whole):
            line, previous = line + whole.count("\n", previous, start), start
            passages[Passage(path, line, start, start + len(text), hash(text))] = text
    return passages


def text_files(path: Path) -> Iterator[tuple[Path, str]]:
    """Each text file at or under `path`, with its text. All that is left out is reported."""
    try:
        if path.is_dir():
            for child in sorted(path.iterdir()):
                if child.name.startswith("."):
                    report_skipped(child, "it is hidden")
                elif child.is_symlink() and child.is_dir():
                    report_skipped(child, "it is a link to a folder")
                else:
                    yield from text_files(child)
        elif not path.is_file():
            report_skipped(path, "it is not a regular file")
        elif (text := read_text(path)).strip():
            yield path, text
        else:
            report_skipped(path, "it is empty")
    except UnicodeError:
        report_skipped(path, "it is not UTF-8 text")
    except OSError as error:
        report_skipped(path, error.strerror)


def report_skipped(path: Path, reason: str | None) -> None:
    print(f"Skipped {path}: {reason}", file=sys.stderr)
