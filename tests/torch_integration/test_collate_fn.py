import collections
import pickle
import re

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, default_collate

from restride.torch import collate_fn

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
PLANAR = "h w c -> c h w"
IMAGES = list(np.random.default_rng(0).integers(0, 256, (4, 5, 6, 3), np.uint8))
Sample = collections.namedtuple("Sample", "label image extras")


def normalized(image):
    """What torchvision's ToTensor and Normalize give."""
    planar = torch.tensor(np.asarray(image)).permute(2, 0, 1) / 255
    return (planar - torch.tensor(MEAN)[:, None, None]) / torch.tensor(STD)[:, None, None]


@pytest.mark.parametrize("kind", [np.asarray, np.asfortranarray, torch.from_numpy, Image.fromarray])
@pytest.mark.parametrize(
    ("field", "make"),
    [
        (0, lambda image, label: (image, label)),
        (-1, lambda image, label: [label / 2, image]),
        ("image", lambda image, label: Sample(label, image, {"box": np.full(4, label)})),
        (1, lambda image, label: Sample(label, image, (label, 1.5))),
        ("image", lambda image, label: {"label": label, "image": image}),
        ("image", lambda image, label: collections.OrderedDict(image=image, label=label)),
        (None, lambda image, label: image),
    ],
)
def test_it_is_the_default_on_normalised_samples(kind, field, make):
    collate = pickle.loads(pickle.dumps(collate_fn(field, PLANAR, mean=MEAN, std=torch.tensor(STD))))
    batch = collate([make(kind(image), label) for label, image in enumerate(IMAGES)])
    expected = default_collate([make(normalized(image), label) for label, image in enumerate(IMAGES)])
    assert type(batch) is type(expected)
    torch.testing.assert_close(batch, expected)


def test_spawned_workers_pad_pil_images():
    images = [image[: 2 + number] for number, image in enumerate(IMAGES)]
    dataset = [{"image": Image.fromarray(image), "name": str(number)} for number, image in enumerate(images)]
    collate = collate_fn("image", PLANAR, mean=MEAN, std=STD, value=-9)
    batches = list(DataLoader(dataset, 2, num_workers=2, collate_fn=collate, multiprocessing_context="spawn"))
    assert [batch["name"] for batch in batches] == [["0", "1"], ["2", "3"]]
    for slot, image in zip([slot for batch in batches for slot in batch["image"]], images, strict=True):
        torch.testing.assert_close(slot[:, : len(image)], normalized(image))
        assert (slot[:, len(image) :] == -9).all()


def test_mean_follows_the_channels():
    expected = torch.stack([normalized(image) for image in IMAGES])
    planar = [image.transpose(2, 0, 1) for image in IMAGES]
    for items, pattern, options, result in [
        (IMAGES, None, {}, expected.permute(0, 2, 3, 1)),
        (planar, None, {}, expected),
        ([image / np.float32(255) for image in planar], None, {}, expected),
        (IMAGES, "... c -> c ...", {}, expected),
        (IMAGES, "… C -> (C) …", {}, expected),
        (IMAGES, "h (w p) c -> h c (w p)", {"p": 2}, expected.transpose(1, 2)),
        (IMAGES, PLANAR, {"mean": np.multiply(MEAN, 255), "std": np.multiply(STD, 255), "scale": 1}, expected),
        (IMAGES, "h w k -> k h w", {"mean": np.reshape(MEAN, (3, 1, 1)), "std": np.reshape(STD, (3, 1, 1))}, expected),
        (IMAGES, PLANAR, {"dtype": torch.bfloat16}, expected.bfloat16()),
    ]:
        torch.testing.assert_close(collate_fn(None, pattern, **{"mean": MEAN, "std": STD, **options})(items), result)


def test_grey_images_and_tokens():
    grey = IMAGES[0][..., 0]
    batch = collate_fn(None, PLANAR, mean=(0.5,), std=(0.5,))([Image.fromarray(grey)])
    torch.testing.assert_close(batch, torch.tensor(grey)[None, None] / 127.5 - 1)
    tokens = collate_fn("ids", value=-1, size=(4,))([{"ids": [1, 2, 3]}, {"ids": [4]}])["ids"]
    assert tokens.dtype == torch.int64 and tokens.tolist() == [[1, 2, 3, -1], [4, -1, -1, -1]]
    assert collate_fn(None)([np.array([1, 2], ">i2")]).tolist() == [[1, 2]]


def test_an_empty_list_of_tokens_keeps_the_batch_integer():
    for kind in (list, torch.tensor):
        tokens = collate_fn(None, value=-1)([[], kind([1, 2])])
        assert tokens.dtype == torch.int64 and tokens.tolist() == [[-1, -1], [1, 2]]


def test_a_bilevel_image_gives_proper_bools():
    batch = collate_fn(None)([Image.fromarray(np.array([[True, False]]))])
    assert batch.dtype == torch.bool and batch.view(torch.uint8).tolist() == [[[1, 0]]]


PICTURE = Image.fromarray(IMAGES[0])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: collate_fn([(IMAGES[0], 1)]), TypeError, "the result of a call"),
        (lambda: collate_fn(PLANAR), ValueError, "the field first"),
        (lambda: collate_fn(0, PLANAR, means=0.5), TypeError, "means= is not a keyword"),
        (lambda: collate_fn(0, PLANAR, out=torch.empty(1)), TypeError, "out= is not a keyword"),
        (lambda: collate_fn(0, "h w c -> c h"), ValueError, "only on the left"),
        (lambda: collate_fn(0, dtype="flaot32"), TypeError, "flaot32"),
        (lambda: collate_fn(None, "... c -> c ...", mean=MEAN)([IMAGES[0], IMAGES[1][..., :1]]), ValueError, "c=3"),
        (lambda: collate_fn(std=[1, 0, 1]), ValueError, "holds a 0"),
        (lambda: collate_fn(mean=float("nan")), ValueError, "finite"),
        (lambda: collate_fn(mean=[0, 0], std=STD), ValueError, "different lengths"),
        (lambda: collate_fn()(IMAGES), TypeError, "field=None"),
        (lambda: collate_fn()([{"image": IMAGES[0]}]), ValueError, "expected one of ['image']"),
        (lambda: collate_fn()([(IMAGES[0], 1), (IMAGES[1],)]), ValueError, "sample 1 has the fields"),
        (lambda: collate_fn()([("cat.png", 1)]), TypeError, "holds 'cat.png'"),
        (lambda: collate_fn(None)([PICTURE, PICTURE.convert("RGBA")]), ValueError, "modes ['RGB', 'RGBA']"),
        (lambda: collate_fn(None, mean=0.5)([PICTURE.convert("P")]), ValueError, "palette"),
        (lambda: collate_fn(None, mean=127.5)(IMAGES), ValueError, "scale=1"),
        (lambda: collate_fn(None, mean=0.5)([IMAGES[0], IMAGES[1] / 255]), TypeError, "only some"),
        (lambda: collate_fn(None, mean=MEAN)([IMAGES[0][:3]]), ValueError, "a pattern can name the dim"),
        (lambda: collate_fn(None, "h w k -> k h w", mean=MEAN)(IMAGES), ValueError, "has no dim c"),
        (lambda: collate_fn(None, PLANAR, mean=MEAN)([IMAGES[0], IMAGES[1][..., :1]]), ValueError, "expected c=3"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=re.escape(message)):
        call()
