import os
import shutil

import numpy as np
import pytest
import tifffile

from aipr_jax import InputError, load_dataset, write_labelling_page
from aipr_jax.cli import main
from aipr_jax.spray.data.ranges import labelled_pages
from aipr_jax.spray.labelling.suggest import worth_labelling
from aipr_jax.spray.labels import read_labels

ODD = '=a, "b" </script>'


@pytest.fixture
def shots(tmp_path, draw):
    """A stack of 12 frames, and two runs of numbered files in one folder, of which the first lacks its frame 2."""
    rng, folder = np.random.default_rng(0), tmp_path / "<img src=x> é"
    (folder / "files").mkdir(parents=True)
    tifffile.imwrite(folder / "a.tif", np.stack([draw(name, rng) for name in ["empty"] * 4 + ["wide"] * 8]))
    for name in ("run1_07", "run1_08", "run1_10", "run1_11", "run2_07", "run2_08", "run2_09"):
        tifffile.imwrite(folder / "files" / f"{name}.tif", draw("collapse", rng))
    return folder


def labels_in(table):
    pages, problems = labelled_pages(read_labels(table)[0])
    assert not problems
    return {page.path.stem if page.index is None else page.index: entry.label for page, entry in pages.items()}


@pytest.mark.parametrize(
    "text",
    [
        "path,label,first,last\na.tif,x,3,5\nfiles/run1_*.tif,y,1,3\n",
        "File;Class;Start frame;End frame\na.tif;x;3.0;5.0\nfiles\\run1_*.tif;y;1;3\n",
        "path,label,frames\na.tif,x,3 - 4\na.tif,x,5\nfiles/run1_*.tif,y,1-3\n",
    ],
)
def test_ranges_take_in_both_ends_and_count_a_missing_file(shots, text):
    (shots / "l.csv").write_text(text)
    assert labels_in(shots / "l.csv") == {3: "x", 4: "x", 5: "x", "run1_08": "y", "run1_10": "y"}
    assert len(set(load_dataset(shots / "l.csv", size=32).groups)) == 2


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("a.tif,x,3,12", "no frame 12"),
        ("a.tif,x,5,3", "line 2: the last frame"),
        ("a.tif,x,03-May,", "not a whole number"),
        ("a.tif,x,1.000,2.000", "not a whole number"),
        ("files,x,0,1", r"not one recording.*run1_\*\.tif"),
        ("a.tif,x,0,4\na.tif,y,4,6", "labelled both"),
    ],
)
def test_a_wrong_range_is_named(shots, row, cause):
    (shots / "l.csv").write_text(f"path,label,first,last\n{row}\n")
    with pytest.raises(InputError, match=cause):
        load_dataset(shots / "l.csv", size=32)


def test_suggestions_are_undecided_or_novel_and_neither_labelled_nor_neighbours():
    first, novelty, labelled = np.full(40, 0.99), np.full(40, 0.5), np.arange(40) == 35
    first[[10, 11, 35]], first[5], novelty[25] = (0.5, 0.52, 0.5), np.nan, 1.5
    assert worth_labelling(np.stack([first, 1 - first], 1), novelty, labelled, 2) == [10, 25]


@pytest.fixture
def browser(tmp_path):
    webdriver = pytest.importorskip("selenium.webdriver")
    if not ((chromium := shutil.which("chromium")) and (driver := shutil.which("chromedriver"))):
        pytest.skip("needs chromium and chromedriver on the PATH, as Debian's chromium-driver brings them")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    for flag in [*flags.split(), "disable-sync", *["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)]:
        options.add_argument(f"--{flag}")
    options.add_experimental_option("prefs", {"download.default_directory": str(tmp_path)})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        opened.set_window_size(1400, 1400)
        yield opened


def test_ranges_are_clicked_saved_and_gone_on_from(shots, trained, browser, tmp_path):
    from selenium.webdriver.support.wait import WebDriverWait

    def find(selector):
        return browser.find_element("css selector", selector)

    def mark(block, places, key):
        for place in places:
            find(f'[data-block="{block}"] [data-place="{place}"]').click()
        find("body").send_keys(key)

    def saved(name):
        find("#save").click()
        WebDriverWait(browser, 60).until(lambda _: (tmp_path / "labels.csv").exists())
        return (tmp_path / "labels.csv").rename(tmp_path / name)

    main(["spray", "label", str(shots), "--out", str(tmp_path / "a.html"), "--classes", "empty,wide", "--count", "10"])
    browser.get((tmp_path / "a.html").as_uri())
    assert find("h2").text.startswith(f"{shots.name}/a.tif 6 of 12") and find("img").get_property("naturalWidth") == 90
    find("#add input").send_keys(ODD + "\n")
    mark(0, [11, 0], "2")
    mark(0, [0, 2], "1")
    mark(0, [11], "0")
    mark(1, [0, 3], "3")
    mark(2, [0], "1")
    find("#undo").click()
    expected = dict.fromkeys(range(3), "empty") | dict.fromkeys(range(3, 11), "wide")
    expected |= dict.fromkeys(["run1_07", "run1_08", "run1_10", "run1_11"], ODD)
    first = saved("first.csv")
    assert labels_in(first) == expected and len(first.read_bytes().splitlines()) == 4

    write_labelling_page(shots / "a.tif", tmp_path / "b.html", labels=first, model=trained[1])
    browser.get((tmp_path / "b.html").as_uri())
    (offer,) = browser.find_elements("css selector", "#suggested .tile")
    assert offer.text.startswith("frame 11\nwide")
    offer.click()
    find('#classes [value="collapse"]').click()
    assert labels_in(saved("second.csv")) == expected | {11: "collapse"}
