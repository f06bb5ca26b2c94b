"""The real granite-docling, which answers in special tokens, and the real SmolVLM2's video. Both come from the hub."""

from pathlib import Path

import av
import numpy as np
import pytest
import reference
import toys
from factors import tiers
from harness import log_of, problems_of
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw
from serving import named_differences, opened, side_files
from toys import chat
from transformers import AutoProcessor
from transformers.video_utils import VideoMetadata

import seetune
from seetune.commands.export.verify import probe_prompts

DOCLING, SMOLVLM2 = "ibm-granite/granite-docling-258M", "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
CLIPS = [(31, 10, 6), (130, 2, 7), (30, 10, 6)]
"""The frames, their rate, and how many are taken."""
QUESTION = "Convert this page to docling."
ANSWER = "<doctag><text><loc_20><loc_100><loc_400><loc_400>A cat sat on the mat.</text>\n</doctag>"


@pytest.fixture
def page(tmp_path):
    """A strip, which is four tiles and the overview."""
    picture = Image.new("RGB", (800, 160), "white")
    ImageDraw.Draw(picture).text((30, 50), "A cat sat on the mat.", "black", font_size=56)
    picture.save(tmp_path / "page.png")
    return str(tmp_path / "page.png")


@pytest.mark.full
@pytest.mark.timeout(1200)
def test_granite_docling_has_the_stock_tokens_and_loss_on_its_own_tags(job, page):
    rows = [chat(f"<image>{QUESTION}", ANSWER, images=[page])]
    settings, processor = (
        job(rows=rows, model_name_or_path=DOCLING, max_steps=1),
        AutoProcessor.from_pretrained(DOCLING),
    )
    inputs, labels = reference.encode(processor, rows[0])
    (shown,) = seetune.show(settings)
    assert (shown.input_ids, shown.labels) == (inputs["input_ids"][0].tolist(), labels[0].tolist())
    assert processor.tokenizer.convert_tokens_to_ids("<doctag>") in shown.labels
    assert problems_of(settings) == []
    output = seetune.train(settings, image_size=256).output_dir  # one small tile, for the sake of time
    loss, processor = log_of(output)[0]["loss"], AutoProcessor.from_pretrained(output)
    stock = reference.step_loss(reference.load(DOCLING).requires_grad_(False), processor, rows).item()
    print(f"seetune's loss is {loss:.6f}, and the stock loss {stock:.6f}")
    assert loss == pytest.approx(stock, rel=1e-4)


@pytest.mark.full
@pytest.mark.timeout(1200)
def test_granite_docling_answers_with_its_tags(page):
    answer = seetune.Chat(model_name_or_path=DOCLING, use_cpu=True, max_new_tokens=60).ask(QUESTION, image=page)
    print(answer)
    assert answer.startswith("<doctag>")
    assert answer.endswith("</doctag>")
    assert "A cat sat on the mat." in answer


@pytest.mark.parametrize(
    ("name", "frames", "fps", "taken"),
    tiers(quick=[("toy", *case) for case in CLIPS], full=[("real", *case) for case in CLIPS]),
)
def test_smolvlm2_has_a_video_as_its_processor_writes_it(job, checkpoint, tmp_path, name, frames, fps, taken):
    model = SMOLVLM2 if name == "real" else str(checkpoint("smolvlm2"))
    clip = str(toys.clip(tmp_path / "a.mp4", frames, fps))
    rows = [chat("<video>What moves?", "A.", videos=[clip]), chat("See <video>", "A.", videos=[clip])]
    with av.open(clip) as container:
        pictures = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    chosen = np.linspace(0, frames - 1, taken).astype(int).tolist()
    processor, video = AutoProcessor.from_pretrained(model), {"type": "video"}
    questions = [video, {"type": "text", "text": "What moves?"}], [{"type": "text", "text": "See "}, video]
    for ours, question in zip(
        seetune.show(job(rows=rows, model_name_or_path=model, video_maxlen=7)), questions, strict=True
    ):
        answer = {"role": "assistant", "content": [{"type": "text", "text": "A."}]}
        text = processor.apply_chat_template([{"role": "user", "content": question}, answer])
        about = VideoMetadata(frames, fps, duration=frames / fps, frames_indices=chosen)
        theirs = processor(text=[text], videos=[[pictures[chosen]]], video_metadata=[[about]], do_sample_frames=False)
        assert ours.input_ids == list(theirs["input_ids"][0])
        assert "\nFrame from 00:00:<fake_token_around_image>" in ours.text


@pytest.mark.full
def test_an_export_of_smolvlm2_writes_and_samples_video_as_training_did(tmp_path):
    base = Path(hf_hub_download(SMOLVLM2, "config.json")).parent
    AutoProcessor.from_pretrained(SMOLVLM2)  # fetches its files into that folder
    settings = {"video_fps": 0.5, "video_maxlen": 12}
    family, notes = side_files(base, tmp_path, {"traits": {"video": True}}, **settings)
    assert "a video" in probe_prompts(family, opened(base, **settings).config.media, tmp_path)
    assert named_differences(tmp_path, family, **settings) == []
    videos = AutoProcessor.from_pretrained(tmp_path).video_processor
    assert (videos.fps, videos.num_frames) == (0.5, 12)
    assert not any("frames as images" in note for note in notes)
