"""Damages small files of every format that we parse, under caps on memory and time: FOLDER CASES [SEED].

A damaged file must give an `InputError` that names it, or keep everything that the damage did not touch.
Prints each case that does neither, and leaves its file in FOLDER.
"""

import contextlib
import faulthandler
import json
import logging
import re
import resource
import shutil
import sys
import warnings
from pathlib import Path

import numpy as np
import psutil
import tifffile
from PIL import Image

from aipr_jax import InputError, list_pages, load_camera, read_image, read_markers, read_particles
from aipr_jax.io.ledger import read_record
from aipr_jax.io.weights import read_weights, write_weights
from aipr_jax.piv.experiment.schema import read_experiment_file
from aipr_jax.spray.labels import read_labels

STORED = Path(__file__).parents[1] / "stored" / "version_1"
BOX, POINTS = np.array([[-20.0, 20], [-15, 15], [-10, 10]]), np.array([[10.0, 5, 0], [-7, 2, 6]])
WORDS = [
    *b"nan inf -inf 1e999 1e308 1e-320 0 -1 99999999999999999999 , ; \" ' [ ] { } # = : null true x &a *a".split(),
    *[b"", b" ", b"\n", b"\t", b"\0", b"\xff", "²٣".encode(), b"9" * 5000, b"[" * 3000],
]
LENS, TURN = "2000,0,500\n0,2100,400\n0,0,1\n0.1,0,0,0,0\n0,0,0\n", "1,0,0\n0,1,0\n0,0,1\n"
OPENCV = {"K": [2000, 0, 500, 0, 2100, 400, 0, 0, 1], "dist": [0.1, 0, 0, 0, 0], "R": [0, 0, 1], "T": [1, 2, 100]}
MARKERS = np.c_[np.indices((3, 3, 2)).reshape(3, -1).T * 2.5, np.random.default_rng(0).uniform(0, 900, (18, 2))]
TEXTS = {
    "markers.csv": "X,Y,Z,col,row\n" + "".join(",".join(f"{v:.2f}" for v in row) + "\n" for row in MARKERS),
    "labels.csv": "path,label,group\n" + "".join(f"run/{i}.tif,{'ab'[i % 2]},r{i // 3}\n" for i in range(9)),
    "cal/c.ori": "1 2 500\n0.1 0.2 0.3\n\n1 0 0\n0 1 0\n0 0 1\n\n0.1 0.2\n50\n\n0.01 0.02 100\n",
    "cal/c.addpar": "0.0001 0 0 0 0 1 0",
    "parameters/ptv.par": "1\nimg/c.tif\ncal/c.tif\n1\n0\n1\n640\n480\n0.01\n0.012\n0\n1\n1.5\n1.33\n5\n",
    "openlpt.txt": f"# model\nPINHOLE\nNone\nNone\n800,1000\n{LENS}{TURN}{TURN}1,2,100\n-1,-2,-100\n",
    "myptv": "Tsai model camera\ncam1\n1000 800\n1 2 300\n0.1 0.2 0.3\n-3000\n4 5\n" + "0.001 0 0 0 0\n" * 3,
    "soloff_c0x.txt": "500\n20\n1\n3\n" + "0.001\n" * 15,
    "soloff_c0y.txt": "400\n1\n20\n2\n" + "0.001\n" * 15,
    "opencv.json": json.dumps(OPENCV, indent=1),
    "opencv.yml": "%YAML:1.0\n" + "".join(f"{k}: !!opencv-matrix\n  data: {v}\n" for k, v in OPENCV.items()),
    "opencv.xml": "<opencv_storage>\n"
    + "".join(f"<{k}><data> {' '.join(map(str, v))} </data></{k}>\n" for k, v in OPENCV.items())
    + "</opencv_storage>",
    "shot.cih": "Record Rate(fps) : 6000\nTotal Frame : 2\nImage Width : 6\nImage Height : 4\nColor Type : Mono\n"
    "Color Bit : 12\nEffectiveBit Depth : 12\nEffectiveBit Side : Lower\n",
}


def write_samples(folder):
    for name, text in TEXTS.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    for name in ("experiment.toml", "cam1.json", "result/run.json", "result/particles_000000.csv"):
        shutil.copy(STORED / name, folder)
    counts = np.random.default_rng(0).integers(4096, size=(2, 4, 6), dtype=np.uint16)
    (folder / "shot.mraw").write_bytes(counts.tobytes()[:72])
    tifffile.imwrite(folder / "stack.tif", counts, photometric="minisblack", compression="lzw")
    tifffile.imwrite(folder / "imagej.tif", counts, imagej=True, truncate=True)
    Image.fromarray(counts[0]).save(folder / "one.png")
    np.savez(folder / "opencv.npz", **OPENCV)
    write_weights(folder / "model.safetensors", {"a": np.arange(5.0)}, {"method": "aipr"})


def camera(name=None):
    def read(path):
        pixels = load_camera(path.parents[1] / name if name else path, BOX).camera.project(POINTS)
        assert np.isfinite(pixels).all()
        return [tuple(pixels.round(1).ravel())]

    return read


def marker_rows(path):
    markers = read_markers(path)
    rows = np.c_[markers.points, markers.pixels]
    assert np.isfinite(rows).all()
    return list(map(tuple, rows))


def frames(path):
    return [read_image(page).tobytes() for page in list_pages(path)[:50]]


CAMERAS = ["cal/c.ori", "openlpt.txt", "myptv", "soloff_c0x.txt", "cam1.json"]
CAMERAS += [f"opencv.{suffix}" for suffix in ("json", "yml", "xml", "npz")]
READERS = {
    "markers.csv": marker_rows,
    "labels.csv": lambda path: [(e.path.name, e.label) for e in read_labels(path)[0]],
    "particles_000000.csv": lambda path: list(map(tuple, read_particles(path).positions)),
    "experiment.toml": lambda path: [read_experiment_file(path).volume.x],
    "run.json": lambda path: [len(read_record(path, "frames")["frames"])],
    "model.safetensors": lambda path: [read_weights(path)[0]["a"].tobytes()],
    **dict.fromkeys(CAMERAS, camera()),
    **dict.fromkeys(["cal/c.addpar", "parameters/ptv.par"], camera("cal/c.ori")),
    **dict.fromkeys(["shot.cih", "stack.tif", "imagej.tif", "one.png"], frames),
}
TABLES, CHECKSUMMED = ("markers.csv", "labels.csv", "particles_000000.csv"), ("model.safetensors", "opencv.npz")


def damage(name, content, rng):
    """The damaged bytes, and how many of the file's records may change with them; None for any number."""
    is_text = b"\0" not in content
    words = list(re.finditer(rb"-?[\w.]+", content))
    word, at, kind = words[rng.integers(len(words))], rng.integers(len(content)), int(rng.integers(5 if is_text else 3))
    before, after = content[: word.start()], content[word.end() :]
    in_header = name in TABLES and b"\n" not in before
    if kind == 0:
        return content[:at], None if is_text else 0
    if kind == 1:
        flipped = content[:at] + bytes([content[at] ^ 1 << rng.integers(8)]) + content[at + 1 :]
        return flipped, 0 if name in CHECKSUMMED else 2 if name in TABLES and b"\n" in content[:at] else None
    if kind == 2:
        changed = before + WORDS[rng.integers(len(WORDS))] + after
        return changed, 0 if name in CHECKSUMMED else 1 if name in TABLES and not in_header else None
    # A number that is lost or doubled must not shift the others into wrong places.
    shifted = before + (word[0] + content[word.end() : word.end() + 1] + word[0]) * (kind == 3) + after
    is_number = re.fullmatch(rb"-?[\d.]+", word[0])
    return shifted, 1 if name in TABLES and not in_header else 0 if is_number and name not in TABLES else None


def fault_in(path, read, clean, allowed):
    faulthandler.dump_traceback_later(20, exit=True)  # ends a hang in compiled code too
    try:
        found = read(path)
    except InputError as error:
        return None if str(error).startswith(str(folder)) and len(str(error)) < 1000 else f"unclear: {error}"
    except Exception as error:
        return repr(error)
    finally:
        faulthandler.cancel_dump_traceback_later()
    return "misread" if allowed is not None and len(set(clean) - set(found)) > allowed else None


if __name__ == "__main__":
    folder, cases, seed = Path(sys.argv[1]), int(sys.argv[2]), int((sys.argv[3:] or [0])[0])
    write_samples(folder)
    logging.disable()
    warnings.simplefilter("ignore")
    with contextlib.suppress(ValueError):  # macOS has no such cap
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**31, resource.RLIM_INFINITY))
    for name, read in READERS.items():
        path, rng = folder / name, np.random.default_rng(seed)
        content, clean = path.read_bytes(), read(path)
        for case in range(cases):
            damaged, allowed = damage(name, content, rng)
            path.write_bytes(damaged)
            if fault := fault_in(path, read, clean, allowed):
                print(shutil.copy(path, f"{path}.{case}"), fault[:300], flush=True)
        path.write_bytes(content)
