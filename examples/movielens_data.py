"""Reads MovieLens-100K, as GroupLens publishes it or as RecBole lays it out, from a folder or a zip file."""

import codecs
import contextlib
import csv
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

# The ratings and the movies, in GroupLens's format and in RecBole's.
_FILE_NAMES = [("u.data", "u.item"), ("ml-100k.inter", "ml-100k.item")]
_RATING_COLUMNS = ["user_id", "item_id", "rating", "timestamp"]
# The order of the flags that end each line of u.item.
_GENRES = (
    "unknown Action Adventure Animation Children's Comedy Crime Documentary Drama Fantasy Film-Noir Horror "
    "Musical Mystery Romance Sci-Fi Thriller War Western"
)
GENRES = {name.casefold(): number for number, name in enumerate(_GENRES.split())}
_MAX_ID = 1_000_000
_DOWNLOAD = "Download ml-100k.zip from https://grouplens.org/datasets/movielens/100k/ and give it as it is."

File = Path | zipfile.Path


class DataError(ValueError):
    pass


class Rating(NamedTuple):
    user: int
    item: int
    stars: int
    time: int


def read_movielens(path: Path) -> tuple[list[Rating], dict[int, list[int]]]:
    """The ratings, and each movie's genre numbers."""
    with _files(path.expanduser()) as (ratings, movies):
        genres = _read_genres(movies)
        return _read_ratings(ratings, genres), genres


def read_titles(path: Path) -> dict[int, str]:
    with _files(path.expanduser()) as (_, movies):
        records = _records(movies, ["item_id", "movie_title"])
        return {_number(fields[0], _MAX_ID, place): fields[1] for place, fields in records}


@contextlib.contextmanager
def _files(path: Path) -> Iterator[tuple[File, File]]:
    """The file of ratings and the file of movies."""
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                yield _pair(path, {Path(name).name: zipfile.Path(archive, name) for name in archive.namelist()})
        else:
            files = sorted(path.glob("*")) + sorted(path.glob("*/*"))
            yield _pair(path, {file.name: file for file in reversed(files)})
    except (OSError, zipfile.BadZipFile, csv.Error) as error:
        raise DataError(f"{path} cannot be read: {error}. {_DOWNLOAD}") from None


def _pair(path: Path, files: dict[str, File]) -> tuple[File, File]:
    for ratings_name, movies_name in _FILE_NAMES:
        if ratings_name in files and movies_name in files:
            return files[ratings_name], files[movies_name]
    raise DataError(f"{path} is no folder or zip file with u.data and u.item, or RecBole's ml-100k.inter. {_DOWNLOAD}")


def _read_ratings(file: File, genres: dict[int, list[int]]) -> list[Rating]:
    ratings = []
    for place, fields in _records(file, _RATING_COLUMNS):
        if len(fields) != len(_RATING_COLUMNS):
            raise DataError(f"{place} has {len(fields)} field(s) instead of user, movie, rating and time. {_DOWNLOAD}")
        limits = (_MAX_ID, _MAX_ID, 5, 2**63)
        rating = Rating(*(_number(field, most, place) for field, most in zip(fields, limits, strict=True)))
        if rating.item not in genres:
            raise DataError(f"{place} rates movie {rating.item}, which the list of movies lacks. {_DOWNLOAD}")
        ratings.append(rating)
    return ratings


def _read_genres(file: File) -> dict[int, list[int]]:
    genres = {}
    for place, fields in _records(file, ["item_id", "class"]):
        flags = fields[-len(GENRES) :]
        if len(fields) == 2 and set(names := fields[1].casefold().split()) <= GENRES.keys():
            numbers = sorted(GENRES[name] for name in names)
        elif len(fields) > len(GENRES) and set(flags) <= {"0", "1"}:
            numbers = [number for number, flag in enumerate(flags) if flag == "1"]
        else:
            raise DataError(f"{place} does not end in the genres of MovieLens-100K. {_DOWNLOAD}")
        genres[_number(fields[0], _MAX_ID, place)] = numbers
    return genres


def _records(file: File, columns: list[str]) -> Iterator[tuple[str, list[str]]]:
    """Each line's place and fields. Under a header such as RecBole's `item_id:token`, only `columns`."""
    lines = re.split(r"\r*\n|\r", _decoded(file.read_bytes()))
    first = next((line for line in lines if line.strip()), "")
    delimiter = max("\t|;,", key=first.count)
    picked, width = None, 0
    for number, line in enumerate(lines, 1):
        fields = [field.strip() for field in next(csv.reader([line], delimiter=delimiter), [])]
        place = f"Line {number} of {file}"
        if not any(fields):
            continue
        names = [field.partition(":")[0].casefold() for field in fields]
        if set(columns) <= set(names):
            picked, width = [names.index(column) for column in columns], len(names)
        elif picked and len(fields) != width:
            raise DataError(f"{place} has {len(fields)} field(s), and the header has {width}. {_DOWNLOAD}")
        elif picked:
            yield place, [fields[index] for index in picked]
        else:
            yield place, fields if fields[-1] else fields[:-1]  # A spreadsheet may end lines with a separator.


def _decoded(data: bytes) -> str:
    try:
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("latin-1")  # As GroupLens writes its titles.


def _number(field: str, most: int, place: str) -> int:
    match = re.fullmatch(r"([0-9]{1,19})(\.0)?", field)
    if not match or int(match[1]) > most:
        raise DataError(f"{place} has {field[:40]!r} where a whole number up to {most} belongs. {_DOWNLOAD}")
    return int(match[1])
