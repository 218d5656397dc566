import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import load_file, save_file
from scipy.ndimage import gaussian_filter
from scipy.special import softmax

from aipr_jax import InputError, ResNet, load_dataset, load_resnet, make_injection, mixup
from aipr_jax.spray.data.dataset import Dataset
from aipr_jax.spray.data.frames import ImageCorrection
from aipr_jax.spray.data.recordings import find_recordings
from aipr_jax.spray.data.splits import divide, find_units
from aipr_jax.spray.labels import read_labels
from aipr_jax.spray.scoring.scores import score
from aipr_jax.spray.timeline import Injection, doubt_of_injection, find_injections, find_stretches
from aipr_jax.spray.training.augment import blur, move_image
from aipr_jax.spray.training.fitting import calibration
from aipr_jax.training.loop import Plateau


def test_logits_are_pytorchs():
    try:
        network, variables = load_resnet("timm/resnet50.tv_in1k")
    except InputError as error:
        pytest.skip(str(error))
    y, x = np.indices((224, 224))
    logits = jax.jit(network.apply)(variables, np.float32(0.5 + 0.5 * np.sin(x * y / 900 + x / 7))[None, ..., None])
    assert_allclose(logits[0, ::200], [-1.4652, -1.33, -0.9843, 2.2766, -0.2043], atol=2e-4)  # from timm 1.0.32


@pytest.mark.parametrize(("depth", "published"), [(34, 21_797_672), (101, 44_549_160), (152, 60_192_808)])
def test_parameter_counts(depth, published):
    shapes = jax.eval_shape(ResNet.of_depth(depth).init, jax.random.key(0), np.zeros((1, 32, 32, 3), "f"))
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes["params"])) == published


def test_partial_or_foreign_weights_are_refused(tiny_weights, tmp_path):
    arrays = load_file(tiny_weights)
    for changed in (
        {k: v for k, v in arrays.items() if k != "layer2.0.bn2.bias"},
        arrays | {"layer1.0.se.w": np.ones(1)},
    ):
        save_file(changed, tmp_path / "w.safetensors")
        with pytest.raises(InputError, match=r"layer\d\.0\.(bn2|se)"):
            load_resnet(tmp_path / "w.safetensors")


@pytest.mark.parametrize("size", [1, 7])
def test_mixup_gives_image_and_label_one_weight_and_partner(size):
    images = np.random.default_rng(0).random((size, 3, 4), "f")
    mixed, labels = jax.jit(mixup, static_argnums=2)(jax.random.key(0), (images, np.eye(size, dtype="f")), 0.4)
    assert_allclose(mixed, np.einsum("ij,jyx->iyx", labels, images), atol=1e-6)
    assert_allclose(labels.sum(1), 1, atol=1e-6)
    assert size == 1 or (labels.max(1) < 0.95).any()


def test_moves_have_their_stated_senses():
    image = np.random.default_rng(0).random((9, 9), "f")
    assert_allclose(move_image(image, 90.0, jnp.zeros(2), False), np.rot90(image), atol=1e-5)
    assert_allclose(move_image(image, 0.0, jnp.array([2.0, 1.0]), True)[1:, 2:], image[:, ::-1][:-1, :-2], atol=1e-6)


def test_the_blur_is_scipys():
    image = np.random.default_rng(0).random((32, 32), "f")
    assert_allclose(jax.jit(blur)(image, 1.5)[7:-7, 7:-7], gaussian_filter(image, 1.5)[7:-7, 7:-7], atol=1e-4)


def test_a_background_goes_at_any_light_and_a_mask_hides_what_is_behind_it():
    background = np.random.default_rng(0).uniform(0.3, 0.7, (32, 32))
    mask, frame = np.indices((32, 32))[0] > 3, 0.5 * background
    frame[:3] = 1
    corrected = ImageCorrection(mask, background).apply(frame)
    assert not corrected[~mask].any() and corrected[mask].std() < 0.05 * frame[mask].std()


@pytest.mark.parametrize("weights", ["my weights/res net", "a/b/c", "-x/y"])
def test_a_wrong_name_of_weights_is_an_input_error(weights):
    with pytest.raises(InputError, match="no such model file"):
        load_resnet(weights)


def test_files_are_sorted_into_recordings(tmp_path):
    names = [f"a/Img{n:07d}" for n in (0, -1, -2, 1)] + [f"b/r{r}_{n}" for r in (1, 2) for n in (5, 10, 15, 25)]
    for name in [*names, "c/cell1", "c/cell2", "c/cell90", "c/lone"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.png").write_bytes(b"\x89PNG")
    found = find_recordings(tmp_path, 100)
    assert [(one.source.name, one.frames, one.rate) for one in found] == [
        ("a", [0, 1, 2, 3], 100),
        ("r1_*.png", [0, 1, 2, 4], 100),
        ("r2_*.png", [0, 1, 2, 4], 100),
        ("c", [0, 1, 2], None),
        ("lone.png", [0], None),
    ]
    assert found[0].pages[0].path.stem == "Img-000002"


def test_the_plateau_schedule_slows_and_stops():
    plateau, history = Plateau("loss", 2, 5), [{"loss": loss} for loss in (3, 2, 2, 2.5, 1, 1, 1, 1, 1, 1)]
    assert_allclose([plateau.slowing(history[:n]) for n in (0, 3, 4, 6, 7, 9)], [1, 1, 0.1, 0.1, 0.01, 0.001])
    assert plateau.best(history) == 4 and plateau.is_over(history) and not plateau.is_over(history[:-1])


def test_calibration_undoes_overconfidence():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (5000, 4))
    assert calibration(3 * logits, rng.multinomial(1, softmax(logits, 1)).argmax(1)) == pytest.approx(1 / 3, rel=0.06)


def test_intervals_widen_when_a_recording_errs_as_one():
    labels, probabilities = np.zeros(100, int), np.eye(2)[(np.arange(100) < 20) * 1]
    apart, together = (
        score(probabilities, labels, units, "ab").accuracy for units in (np.arange(100), np.arange(100) // 20)
    )
    assert apart.value == 0.8 and apart.low == pytest.approx(0.711, abs=0.01) and together.low <= 0.41


def test_splits_keep_recordings_whole_and_classes_spread():
    units = np.repeat(np.arange(30), np.random.default_rng(0).integers(3, 12, 30))
    fold = divide(units, units % 3, [1] * 5)
    assert len(set(zip(units, fold, strict=True))) == 30 and len(set(zip(units % 3, fold, strict=True))) == 15


def test_one_recording_per_class_is_found_without_groups():
    rng, labels, blank = np.random.default_rng(0), np.arange(60) // 20, np.full(60, "")
    images = np.kron(rng.random((3, 4, 4)), np.ones((8, 8)))[labels] + rng.normal(0, 0.1, (60, 32, 32))
    assert (
        "a, b, c are nearly all near-duplicates"
        in find_units(Dataset(images, labels, tuple("abc"), blank, blank, blank)).doubts[1]
    )


def test_the_leaking_public_sample_is_doubted(recordings):
    assert "near-duplicates" in find_units(load_dataset(recordings.parent / "images" / "two_phase_flow")).doubts[1]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffSprays\r\n\r\nLabel;Group;File name\r\nWide; r1 ;a\\1.tif\r\n;;\r\nnarrow;R1;2.tif\r\nwide;r2;3.tif",
        'sep=,\npath,label,group,\n"a/1.tif",Wide,r1,\n2.tif,narrow,r1,\n3.tif,WIDE. ,r2,\n',
        "path\tclass\trecording\na/1.tif\tWide\tr1\n2.tif\tnarrow\tr1\n3.tif\tWide\tr2\n",
    ],
)
def test_label_tables_as_people_save_them(tmp_path, text):
    (tmp_path / "l.csv").write_text(text, encoding="utf-8", newline="")
    entries, classes = read_labels(tmp_path / "l.csv")
    expected = [("a/1.tif", "Wide", "r1"), ("2.tif", "narrow", "r1"), ("3.tif", "Wide", "r2")]
    assert classes == ["narrow", "Wide"] and [e[:3] for e in entries] == [
        (tmp_path / p, *rest) for p, *rest in expected
    ]


def test_events_ignore_flicker_and_admit_a_cut_off_injection():
    states = np.array([1, 1, 1, 1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 1, 2, 1, 1, 1, 2, 2, 2, 2])
    probabilities = np.eye(3)[states]
    probabilities[21] = np.nan
    assert find_injections(probabilities, [0], [2]) == [(None, 3, None), (13, None, 19)]


def test_every_change_of_class_is_found_with_its_transition():
    second = np.array([0, 0, 1, 0, 0, 0, 0.2, 0.6, 0.4, 0.7, 0.8, 1, 1, 1, 0, 0])
    assert find_stretches(np.stack([1 - second, second], 1)) == [(0, 0, 6, None), (1, 7, 13, 5), (0, 14, 15, 0)]


def test_an_injection_carries_the_doubt_of_its_frames():
    assert doubt_of_injection(Injection(None, None, None), ["unfamiliar"] * 9) == (1, "unfamiliar")
    for flag, reason in (("uncertain", ""), ("missing", "missing")):
        assert doubt_of_injection(Injection(10, 29, None), [""] * 8 + [flag] * 3 + [""] * 29) == (0.05, reason)


def test_a_collapsed_spray_is_narrower_and_longer():
    (apart, labels), (collapsed, others) = (make_injection(c, 6, seed=3) for c in (0, 1))
    (width, length), (narrow, long) = ([(s[3] > 1000).any(axis).sum() for axis in (0, 1)] for s in (apart, collapsed))
    assert narrow < 0.65 * width and long > 1.1 * length and (labels[3], others[3]) == (0, 2)
