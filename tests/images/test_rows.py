"""Rows with images, in the shapes that people have them, and the pictures as they are saved."""

import base64
import http.server
import io
import json
import pickle
import struct
import threading
import zlib
from functools import cache, partial

import datasets
import numpy as np
import PIL.Image
import pyarrow
import pyarrow.parquet
import pytest

from lorafit.api.objects import store_rows
from lorafit.api.rows import RowReader
from lorafit.config.schema import Config
from lorafit.data.chat.renderer import Renderer
from lorafit.data.datum import Datum
from lorafit.data.preferences import load_pairs, load_rated
from lorafit.data.prompts import load_prompts
from lorafit.data.sft import load_sft, render_row
from lorafit.data.tokens import Tokens
from lorafit.engine.arguments import check_images
from lorafit.errors import InputError
from lorafit.models.image import Image, as_png
from tests.commands import invoke
from tests.tokenizer import save_tiny_tokenizer
from tests.vision import chat, noise, their_inputs

A, B = noise(96, 64, seed=1), noise(64, 128, seed=2)
DATA_URL = "data:image/png;base64," + base64.b64encode(as_png(A)).decode()
Q, R = "What is it?", "Noise."
ASKED, REPLY = {"role": "user", "content": Q}, {"role": "assistant", "content": R}
TAGGED = ASKED | {"content": f"<image>{Q}"}


def asking(*parts):
    return {"role": "user", "content": [*parts, {"type": "text", "text": Q}]}


SHAPES = {
    "TRL": {"images": ["a.png"], "messages": [asking({"type": "image"}), REPLY]},
    "TRL, with no place": {"image": "a.png", "messages": [ASKED, REPLY]},
    "TRL, a prompt": {"image": "a.png", "prompt": [ASKED], "completion": [REPLY]},
    "transformers": {"messages": [asking({"type": "image", "path": "a.png"}), REPLY]},
    "in the part and the column": {
        "images": ["a.png"],
        "messages": [asking({"type": "image", "image": "a.png"}), REPLY],
    },
    "OpenAI": {"messages": [asking({"type": "image_url", "image_url": {"url": DATA_URL, "detail": "low"}}), REPLY]},
    "OpenAI's responses": {"messages": [asking({"type": "input_image", "image_url": DATA_URL}), REPLY]},
    "LLaMA-Factory and ms-swift": {"images": ["a.png"], "messages": [TAGGED, REPLY]},
    "Alpaca": {"images": ["a.png"], "instruction": f"<image>{Q}", "input": "", "output": R},
    "LLaVA": {
        "id": "7",
        "image": "a.png",
        "conversations": [{"from": "human", "value": f"<image>\n{Q}"}, {"from": "gpt", "value": R}],
    },
    "Ollama": {"messages": [ASKED | {"images": ["a.png"]}, REPLY]},
    "a column of photos": {"Photo": "a.png", "id": "first.jpg", "Question": Q, "Answer": R},
    "columns": {"image": DATA_URL, "image_url": "https://example.com/a.png", "question": Q, "answer": R},
}


@cache
def renderer_of(model):
    return Renderer.new(Config(model={"path": str(model)}, data={"train": "none"}))


@pytest.fixture
def load(vlm, tmp_path):
    """Reads rows, or a path, from beside a.png and b.png."""
    A.save(tmp_path / "a.png")
    B.save(tmp_path / "b.png")

    def load(rows, loader=load_sft, sections=None, **data):
        if isinstance(rows, list):
            (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        path = tmp_path / ("rows.jsonl" if isinstance(rows, list) else rows)
        config = Config(model={"path": str(vlm("qwen3_5"))}, data={"train": str(path)} | data, **sections or {})
        return loader(config, renderer_of(vlm("qwen3_5")))

    return load


@pytest.fixture
def assert_is(vlm):
    """Holds a Datum or a prompt's tokens to what transformers' processor makes of these turns."""

    def check(found, *turns):
        tokens = Tokens(found.tokens, found.images) if isinstance(found, Datum) else found
        theirs = their_inputs(vlm("qwen3_5"), chat(*turns), add_generation_prompt=len(turns) % 2 == 1)
        assert tokens == theirs["input_ids"][0].tolist()
        pictures = [part.tobytes() for turn in turns for part in turn if not isinstance(part, str)]
        assert [span.image.pixels().tobytes() for span in tokens.images] == pictures
        covered = [at for span in tokens.images for at in range(span.start, span.stop)]
        assert covered == theirs["mm_token_type_ids"][0].nonzero().flatten().tolist()

    return check


def test_every_shape_gives_what_the_processor_gives(load, assert_is):
    rows = load([*SHAPES.values(), {"messages": [ASKED, REPLY]}]).train
    for datum in rows[:-1]:
        assert_is(datum, [A, Q], [R])
    assert_is(rows[len(SHAPES)], [Q], [R])
    assert not rows.notes


def test_tags_place_images_in_any_turn_and_are_text_in_a_row_without_images(load, assert_is):
    turns = [ASKED | {"content": "Is <image> big?"}, REPLY | {"content": "<image> is a tag."}]
    turns += [ASKED | {"content": "And this?\n<image>"}, REPLY]
    *_, last, plain = load([{"images": ["a.png", "b.png"], "messages": turns}, {"messages": [TAGGED, REPLY]}]).train
    assert_is(last, ["Is ", A, " big?"], ["<image> is a tag."], ["And this?", B], [R])
    assert_is(plain, [f"<image>{Q}"], [R])


def test_bytes_in_parquet_and_objects_from_python(load, assert_is, tmp_path, monkeypatch):
    verl = {"prompt": [TAGGED], "images": [{"bytes": as_png(A), "path": None}], "reward_model": {"ground_truth": R}}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([verl]), tmp_path / "verl.parquet")
    [prompt] = load("verl.parquet", load_prompts, {"task": "grpo"}).train
    assert_is(prompt.tokens, [A, Q])
    assert (prompt.text, prompt.columns) == (Q, {"reward_model": {"ground_truth": R}, "answer": R})
    assert prompt.conversation.messages[0]["images"] == [prompt.tokens.images[0].image]

    monkeypatch.chdir(tmp_path)
    rows = [{"image": image, "question": Q, "answer": R} for image in (A, as_png(A), "a.png", tmp_path / "a.png")]
    table = datasets.Dataset.from_list(rows[:1])
    table.save_to_disk(tmp_path / "saved")
    for source in (store_rows(rows), store_rows(table), store_rows(table.to_pandas()), "saved"):
        for datum in load(source).train:
            assert_is(datum, [A, Q], [R])


def test_an_image_folder_of_captions(load, assert_is, tmp_path):
    for split, picture in {"train": A, "test": B}.items():
        (folder := tmp_path / "set" / split).mkdir(parents=True)
        picture.save(folder / "1.png")
    (tmp_path / "set/train/metadata.jsonl").write_text(json.dumps({"file_name": "1.png", "text": R}))
    (tmp_path / "set/test/metadata.csv").write_text(f"file_name,caption\n1.png,{R}\n")
    splits = load("set", eval=str(tmp_path / "set"))
    assert_is(splits.train[0], [A], [R])
    assert_is(splits.eval[0], [B], [R])
    assert not any(".png" in note for note in splits.train.notes)


def test_a_table_names_its_images_under_a_folder_of_their_own(load, assert_is, tmp_path):
    (tmp_path / "tables").mkdir()
    (tmp_path / "tables/rows.csv").write_text(f'scan,question,answer\n"[""a.png"", ""b.png""]",{Q},{R}\n,{Q},{R}\n')
    both, none = load("tables/rows.csv", columns={"images": "scan"}, image_folder=str(tmp_path)).train
    assert_is(both, [A, B, Q], [R])
    assert_is(none, [Q], [R])


def test_pairs_and_rated_rows_keep_their_images(load, assert_is):
    rows = [
        {"images": ["a.png"], "prompt": [asking({"type": "image"})], "chosen": [REPLY], "rejected": "No."},
        {"images": ["a.png"], "messages": [TAGGED, REPLY], "rejected_response": "No."},
        {"images": ["a.png"], "messages": [TAGGED, REPLY], "rejected_images": ["b.png"]},
    ]
    pairs = load(rows, load_pairs, {"task": "dpo"}).train
    for pair, rejected in zip(pairs, [(A, "No."), (A, "No."), (B, R)], strict=True):
        assert_is(pair.chosen, [A, Q], [R])
        assert_is(pair.rejected, [rejected[0], Q], [rejected[1]])
    rows = [{"image": name, "prompt": Q, "completion": name, "label": True} for name in ("a.png", "b.png")]
    first, second = load(rows, load_rated, {"task": "kto"}).train
    assert_is(first.with_reply_of(second, 200), [A, Q], ["b.png"])


def test_rows_that_differ_only_in_their_pictures_are_different_rows(load, tmp_path):
    rows = [{"image": name, "question": Q, "answer": R} for name in ("a.png", "c.png")]
    noise(96, 64, seed=3).save(tmp_path / "c.png")
    splits = load(rows, eval_fraction=0.5)
    assert (len(splits.train), len(splits.eval), splits.train.notes) == (1, 1, [])

    before = load(rows).train
    near, far = (pickle.dumps(before[1].images[0].image.to_send(is_near)) for is_near in (True, False))
    assert len(near) < 1000 < len(far) and pickle.loads(near).content == pickle.loads(far).content
    noise(96, 64, seed=4).save(tmp_path / "c.png")
    with pytest.raises(InputError, match=r"c\.png has changed since the rows were read"):
        before[1].images[0].image.to_send(to_this_machine=True)
    after = load(rows).train
    assert after.fingerprint != before.fingerprint
    assert after[1].images[0].image == Image.of(tmp_path / "c.png")


def test_a_row_is_never_cut_inside_an_image(load):
    turns = [TAGGED, REPLY, {"role": "tool", "content": "<image>"}, REPLY]
    row = {"images": ["a.png", "b.png"], "messages": turns}
    second = load([row]).train[0].images[1]
    [cut] = load([row], max_length=second.start + 3).train
    assert (len(cut), len(cut.images)) == (second.start, 1)


def test_rows_past_the_first_chunks_are_read_by_workers(load, monkeypatch, tmp_path):
    monkeypatch.setattr("lorafit.data.encoding.CHUNK_ROWS", 1)
    for number in range(7):
        noise(64, 64 + 32 * number).save(tmp_path / f"{number}.png")
    rows = load([{"image": f"{number}.png", "question": Q, "answer": R} for number in range(7)]).train
    assert [datum.images[0].grid for datum in rows] == [(2 + number, 2) for number in range(7)]


def test_a_typed_image_token_takes_no_features(vlm):
    renderer = renderer_of(vlm("qwen3_5"))
    row = {"image": A, "question": "<|image_pad|> is this?", "answer": "<|image_pad|>"}
    for as_text, stray in (("auto", 0), (False, 2)):
        [datum] = render_row(renderer, row, 200, special_tokens_as_text=as_text)
        [span] = datum.images
        assert np.count_nonzero(datum.tokens == renderer.vision.token_id) == span.length + stray
        assert renderer.tokenizer.decode(datum.tokens[span.stop :]).count("<|image_pad|>") == 2


def test_tokens_keep_their_images_and_a_datum_that_lost_them_is_refused(vlm):
    renderer = renderer_of(vlm("qwen3_5"))
    run = renderer.image_tokens(Image.of(noise(256, 256)))
    tokens = [5, 6] + run + [7]  # noqa: RUF005
    assert [(span.start, span.length) for span in pickle.loads(pickle.dumps(tokens)).images] == [(2, 64)]
    assert (tokens[1:].images[0].start, tokens[3:].images, tokens[:-2].images) == (1, (), ())
    assert tokens != [5, 6] + renderer.image_tokens(Image.of(noise(256, 256, seed=1))) + [7]  # noqa: RUF005
    assert Datum(tokens).target_count == 2
    check_images([Datum(tokens)], renderer.vision)
    with pytest.raises(InputError, match="has an image's tokens, and not the image"):
        check_images([Datum(list(tokens), Datum(tokens).weights)], renderer.vision)
    with pytest.raises(InputError, match="span is not where this model's image tokens are"):
        check_images([Datum([4, *tokens], images=tokens.images)], renderer.vision)
    with pytest.raises(InputError, match="each must lie whole"):
        Datum(tokens[:30], images=tokens.images)


def huge_png():
    """A header that claims 10,000 by 10,000 pixels, and no pixel."""

    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", struct.pack(">II5B", 10**4, 10**4, 8, 2, 0, 0, 0)) + chunk(b"IDAT", b"")
    )


def saved(picture, form, **options):
    picture.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "changes", "message"),
    [
        (None, {}, r"bad\.png does not exist; data\.image_folder"),
        (b"<html>Not found</html>", {}, r"bad\.png is not a JPEG, PNG"),
        (as_png(A)[:2000], {}, r"bad\.png is damaged"),
        (saved(noise(400, 400), "JPEG")[:9000], {}, r"bad\.png is damaged"),
        (huge_png(), {}, "has more than 80,000,000 pixels"),
        (saved(A, "TIFF", save_all=True, append_images=[B]), {}, "several frames or pages"),
        (as_png(noise(900, 2)), {}, "the processor refuses an image of 900x2"),
        (None, {"image": "a.png", "question": "<image><image>"}, "places for 2 .* the row has 1"),
        (None, {"image": None, "question": "<image>"}, "places for 1 .* the row has 0"),
        (None, {"image": ["a.png", "b.png"], "question": "<image>"}, "places for 1 .* the row has 2"),
        (None, {"image": "data:image/png;base64,???"}, "base64 is damaged"),
        (None, {"image": "."}, "is not a file"),
        (None, {"image": None, "scan": DATA_URL}, r"set data\.columns\.images=scan"),
        (None, {"image": None, "file": "My Scans/A.JPG"}, r"set data\.columns\.images=file"),
        (None, {"image": r"C:\Scans\a.png"}, "has a Windows path"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_named_by_its_row(load, tmp_path, content, changes, message):
    if content:
        (tmp_path / "bad.png").write_bytes(content)
    rows = [SHAPES["TRL"], {"image": "bad.png", "question": Q, "answer": R} | changes]
    with pytest.raises(InputError, match=rf"rows\.jsonl, line 2: .*{message}"):
        load(rows)
    assert len(load(rows, skip_bad_rows=True).train) == 1


def test_an_empty_cell_among_images_is_named(load):
    [note] = load([{"photo": name, "question": Q, "answer": R} for name in ("a.png", "")]).train.notes
    assert "image is empty" in note and "line 2" in note


def test_a_url_is_fetched_only_if_that_is_allowed(load, assert_is, tmp_path):
    asked = []

    class Files(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), partial(Files, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        there, gone = ({"image": f"http://127.0.0.1:{server.server_port}/{name}", "text": R} for name in ("a.png", "x"))
        with pytest.raises(InputError, match=r"line 1: .* is not fetched unless data\.image_urls is true"):
            load([there])
        assert not asked
        assert_is(load([there], image_urls=True).train[0], [A], [R])
        with pytest.raises(InputError, match="cannot be fetched: HTTP Error 404"):
            load([gone], image_urls=True)
        server.shutdown()


def test_pictures_are_what_a_person_sees():
    upright = PIL.Image.new("RGB", (32, 16), "blue")
    upright.paste("red", (0, 0, 16, 16))
    exif = PIL.Image.Exif()
    exif[0x0112] = 6  # the camera was held upright, and saved its rows turned to the left
    clear = upright.convert("RGBA")
    clear.paste((0, 0, 0, 0), (16, 0, 32, 16))
    greys = np.repeat([[0x4000] * 16 + [0xC000] * 16], 16, axis=0).astype(np.uint16)
    red, blue, white = (255, 0, 0), (0, 0, 255), (255, 255, 255)
    cases = {
        **{
            form: (saved(upright.rotate(90, expand=True), form, exif=exif), red, blue)
            for form in ("JPEG", "WEBP", "TIFF")
        },
        "RGBA": (saved(clear, "PNG"), red, white),
        "a palette": (saved(clear, "GIF"), red, white),
        "CMYK": (saved(upright.convert("CMYK"), "JPEG"), red, blue),
        "grey": (saved(upright.convert("L"), "JPEG"), (76,) * 3, (29,) * 3),
        "16 bits": (saved(PIL.Image.fromarray(greys), "PNG"), (64,) * 3, (192,) * 3),
    }
    for name, (content, left, right) in cases.items():
        for image in (Image.of(content), Image.of(PIL.Image.open(io.BytesIO(content)))):
            pixels = image.pixels()
            assert (pixels.mode, pixels.size, (image.width, image.height)) == ("RGB", (32, 16), (32, 16)), name
            assert np.abs(np.array([pixels.getpixel((x, 8)) for x in (3, 28)]) - [left, right]).max() < 12, name
            sent = PIL.Image.open(io.BytesIO(base64.b64decode(image.data_url().partition(",")[2])))
            assert sent.tobytes() == pixels.tobytes(), name


def test_the_default_bounds_the_pixels_and_says_so(vlm, tmp_path):
    PIL.Image.new("RGB", (2048, 2048)).save(tmp_path / "big.png")
    (tmp_path / "rows.jsonl").write_text(json.dumps({"image": "big.png", "question": Q, "answer": R}))
    words = "inspect-data", "--model", vlm("qwen3_5"), "--data", tmp_path / "rows.jsonl", "data.max_length=2000"
    output = " ".join(invoke(*words).output.split())
    assert "<|vision_start|>(big.png, 2048x2048, 1,024 tokens)<|vision_end|>" in output
    assert "an image is scaled down to 1,048,576 pixels; model.image_kwargs.max_pixels" in output
    output = invoke(*words, "model.image_kwargs.max_pixels=65536").output
    assert "64 tokens)" in output and "scaled down" not in output
    assert "model.image_kwargs.pixels: the processor takes only" in invoke(*words, "model.image_kwargs.pixels=9").output


@pytest.mark.parametrize("shape", ["TRL", "OpenAI"])
def test_another_family_is_refused_by_name_before_its_weights_are_asked_for(tmp_path, shape):
    (model := tmp_path / "model").mkdir()
    (save_tiny_tokenizer(model) / "config.json").write_text(
        json.dumps({"model_type": "mllama", "vision_config": {"a": 1}})
    )
    (tmp_path / "rows.jsonl").write_text(json.dumps(SHAPES[shape]))
    config = Config(model={"path": str(model)}, data={"train": str(tmp_path / "rows.jsonl"), "skip_bad_rows": True})
    for download in (True, False):  # The folder has no weights, so asking for them would give another message.
        with pytest.raises(InputError, match=r"line 1: .*cannot train a model of type mllama on images"):
            RowReader(download=download).read(config)
