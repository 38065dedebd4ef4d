"""Follows the README and the guides with the models that they name, and holds each page to the output that it shows.

It downloads from Hugging Face and takes minutes, so pytest collects it only by name.
"""

import shutil
import subprocess
from contextlib import closing

import pytest
from PIL import Image
from skimage import data

from tests.manual import Reader
from tests.service.process import BIN


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    return tmp_path_factory.mktemp("exports")


@pytest.mark.parametrize(
    ("page", "num_blocks"),
    [
        ("README.md", 3),
        ("docs/guides/search.md", None),
        ("docs/guides/images.md", 3),
        ("docs/guides/chat.md", None),
        ("docs/guides/faster.md", None),
    ],
)
def test_a_page_prints_what_it_shows(page, num_blocks, exports, tmp_path):
    def export(name, folder):
        if not (exports / name).exists():
            subprocess.run([BIN / "torchless", "export", name, exports / name], check=True)
        shutil.copytree(exports / name, tmp_path / folder)

    (tmp_path / "photos").mkdir()
    for photograph in (data.astronaut, data.coffee, data.rocket):
        Image.fromarray(photograph()).save(tmp_path / f"photos/{photograph.__name__}.jpg")
    Image.fromarray(data.chelsea()).save(tmp_path / "cat.jpg")
    with closing(Reader(tmp_path, export)) as reader:
        assert reader.follow(page, num_blocks)
    assert [printed for _, printed in reader.printed] == [shown for shown, _ in reader.printed]
