"""The MovieLens example, on made-up ratings in the real files' formats."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from examples import movielens_data
from examples.movielens_data import GENRES, DataError, read_movielens, read_titles

GENRES_OF = {item: sorted({item % 19, 3 * item % 19}) for item in range(1, 41)}
# Even movies are liked.
RATINGS = [
    (user, int(item), 2 if item % 2 else 5, 880_000_000 + time)
    for user in range(1, 31)
    for time, item in enumerate(np.random.default_rng(user).permutation(40)[:25] + 1)
]


def write(folder, files, encoding="latin-1", newline="\n"):
    folder.mkdir(parents=True, exist_ok=True)
    for name, lines in files.items():
        (folder / name).write_text("\n".join(lines) + "\n", encoding, newline=newline)
    return folder


def grouplens():
    flags = {item: "|".join(str(int(genre in genres)) for genre in range(19)) for item, genres in GENRES_OF.items()}
    return {
        "u.data": ["\t".join(map(str, rating)) for rating in RATINGS],
        "u.item": [f"{item}|Misérables, Les; {item}|01-Jan-1995||link|{line}" for item, line in flags.items()],
    }


def recbole():
    names = {item: " ".join(list(GENRES)[genre].title() for genre in genres) for item, genres in GENRES_OF.items()}
    return {
        "ml-100k.inter": ["user_id:token\titem_id:token\trating:float\ttimestamp:float", *grouplens()["u.data"]],
        "ml-100k.item": [
            "item_id:token\tmovie_title:token_seq\trelease_year:token\tclass:token_seq",
            *(f"{item}\tMisérables, Les\t1995\t{line}" for item, line in names.items()),
        ],
    }


@pytest.mark.parametrize(("encoding", "newline"), [("latin-1", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")])
@pytest.mark.parametrize("files_of", [grouplens, recbole])
def test_both_formats_as_a_folder_or_a_zip(tmp_path, files_of, encoding, newline):
    folder = write(tmp_path / "download" / "ml-100k", files_of(), encoding, newline)
    archive = Path(shutil.make_archive(tmp_path / "ml-100k", "zip", folder.parent))
    for path in (folder, folder.parent, archive):
        assert read_movielens(path) == (RATINGS, GENRES_OF)
        assert read_titles(path)[7].startswith("Misérables, Les")


@pytest.mark.parametrize(
    ("name", "line", "message"),
    [
        ("u.data", "1\t2\t3", "has 3 field"),
        ("u.data", "1\t2\tgood\t4", "has 'good' where a whole number up to 5"),
        ("u.data", "1\t2\t3\t8.8E+08", "has '8.8E"),
        ("u.data", "1\t99\t3\t4", "rates movie 99"),
        ("u.item", "41|Title|0|1", "does not end in the genres"),
    ],
)
def test_a_wrong_line_is_named(tmp_path, name, line, message):
    files = grouplens()
    files[name].insert(4, line)
    with pytest.raises(DataError, match=f"Line 5 of .*{name} {message}"):
        read_movielens(write(tmp_path, files))


def test_lines_that_a_spreadsheet_saved(tmp_path):
    files = grouplens()
    files["u.data"] = [line.replace("\t", ";") + ";" for line in files["u.data"]] + [";;;;"]
    assert read_movielens(write(tmp_path, files)) == (RATINGS, GENRES_OF)


def test_a_wrong_path_says_what_to_download(tmp_path):
    for path in (tmp_path, tmp_path / "missing.zip", Path(__file__)):
        with pytest.raises(DataError, match=r"Download ml-100k\.zip"):
            read_movielens(path)


def test_the_example_trains_serves_ranks_and_matches_torchrec(tmp_path):
    script = Path(movielens_data.__file__).with_name("movielens.py")
    done = subprocess.run(
        [sys.executable, script, write(tmp_path, grouplens()), "--epochs", "15"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "600 ratings to train on, 150 held out" in done.stdout
    torchrec_auc, served_auc = map(float, re.findall(r"AUC of .*: +(\S+)", done.stdout))
    assert served_auc == pytest.approx(torchrec_auc, abs=1e-3) and served_auc > 0.9
    assert float(re.search(r"Largest difference: +(\S+)", done.stdout)[1]) <= 1e-5
    assert 0 < float(re.search(r"hit rate (\S+)%", done.stdout)[1]) < 100
    top = [int(movie) for movie in re.findall(r"\d+\. 0?1?\.\d+  Misérables, Les; (\d+)", done.stdout)]
    unseen = GENRES_OF.keys() - {movie for user, movie, *_ in RATINGS if user == 1}
    assert len(set(top) & unseen) == 10 and top[0] % 2 == 0
