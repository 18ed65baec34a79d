"""Made-up samples of text, images, video and audio, as the processors lay them out, and a tiny Qwen3-Omni."""

import torch
import transformers
from hypothesis import strategies as st

from accel._models._building import token_types, transformers_release
from accel._models.tiny_model import END, IMAGE, PAD, START, VIDEO

AUDIO, AUDIO_START, AUDIO_END = range(VIDEO + 1, VIDEO + 4)
PIXELS, MELS = 96, 16

_sides = st.sampled_from([2, 4, 6])
_text = st.tuples(st.just("text"), st.integers(1, 6))
_image = st.tuples(st.just("image"), _sides, _sides)
_video = st.tuples(st.just("video"), st.integers(1, 3), _sides, _sides)
_seconds, _frames = st.sampled_from([2.0, 1.0, 0.5, 0.0, 2 / 1.97, 1 / 3, 0.07]), st.integers(1, 330)
_clip = st.tuples(st.integers(1, 4), _sides, _sides, _seconds)
_audio = st.tuples(st.just("audio"), _frames)

vl_parts = st.lists(st.one_of(_text, _image, _video), min_size=1, max_size=4)
silent_parts = st.lists(st.one_of(_text, _image, _audio, st.tuples(st.just("clip"), _clip)), min_size=1, max_size=5)
sound_parts = st.lists(
    st.one_of(_text, _image, _audio, st.tuples(st.just("clip"), _clip, _frames)), min_size=1, max_size=5
)


def audio_tokens(frames):
    return frames // 100 * 13 + -(frames % 100 // -8)


def sample(*parts, seed=0):
    """Parts: ("text", tokens), ("image", h, w) and ("video", t, h, w).

    For Omni: ("audio", frames), ("clip", (t, h, w, seconds)), and a clip with frames of sound after that.
    """
    generator = torch.Generator().manual_seed(seed)
    ids, images, videos, seconds, audios = [], [], [], [], []
    for kind, *size in parts:
        if kind == "text":
            ids += torch.randint(256, size, generator=generator).tolist()
        elif kind == "image":
            images.append([1, *size])
            ids += [START, *[IMAGE] * (size[0] * size[1] // 4), END]
        elif kind == "video":
            videos.append(size)
            ids += [7, 8, START, *[VIDEO] * (size[1] * size[2] // 4), END] * size[0]
        elif kind == "audio":
            audios += size
            ids += [AUDIO_START, *[AUDIO] * audio_tokens(size[0]), AUDIO_END]
        else:
            (t, h, w, apart), *sound = size
            videos.append([t, h, w])
            seconds.append(apart)
            audios += sound
            inside = [VIDEO] * (t * h * w // 4)
            if sound:
                inside = [AUDIO_START, inside[0], *[AUDIO] * audio_tokens(sound[0]), *inside[1:], AUDIO_END]
            ids += [START, *inside, END]
    ids = torch.tensor([ids])
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids.masked_fill(ids > 255, -100)}
    for name, pixels, grids in (("image", "pixel_values", images), ("video", "pixel_values_videos", videos)):
        if grids:
            inputs[f"{name}_grid_thw"] = torch.tensor(grids)
            inputs[pixels] = torch.randn(sum(t * h * w for t, h, w in grids), PIXELS, generator=generator)
    if seconds:
        inputs["video_second_per_grid"] = torch.tensor(seconds)
    if audios:
        inputs["input_features"] = torch.randn(len(audios), MELS, max(audios), generator=generator)
        inputs["feature_attention_mask"] = (torch.arange(max(audios)) < torch.tensor(audios)[:, None]).int()
    return inputs


def padded(samples, side):
    """What position ids depend on."""

    def rows(key, filler, side=side):
        found = [row for s in samples if key in s for row in s[key]]
        return torch.nn.utils.rnn.pad_sequence(found, True, filler, side)

    batch = {"input_ids": rows("input_ids", PAD), "attention_mask": rows("attention_mask", 0)}
    for key in ("image_grid_thw", "video_grid_thw", "video_second_per_grid"):
        if found := [s[key] for s in samples if key in s]:
            batch[key] = torch.cat(found)
    if any("input_features" in s for s in samples):
        batch["feature_attention_mask"] = rows("feature_attention_mask", 0, "right")
    return batch


def for_stock(inputs):
    """With the token types that Qwen3-VL wants, and a grid for each frame where it cannot split them itself."""
    inputs = inputs | token_types(inputs["input_ids"], IMAGE, VIDEO)
    if transformers_release() == (5, 3) and "video_grid_thw" in inputs:
        frames = [[1, h, w] for t, h, w in inputs["video_grid_thw"].tolist() for _ in range(t)]
        inputs["video_grid_thw"] = torch.tensor(frames)
    return inputs


def thinker():
    rope = {"rope_type": "default", "mrope_section": [6, 5, 5], "mrope_interleaved": True}
    text = {"vocab_size": AUDIO_END + 1, "hidden_size": 32, "num_hidden_layers": 2, "head_dim": 32}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 32, "initializer_range": 0.2}
    text |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
    text |= (
        {"rope_scaling": rope} if transformers_release() < (5, 0) else {"rope_parameters": rope | {"rope_theta": 1e6}}
    )
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "patch_size": 4, "out_hidden_size": 32}
    vision |= {"depth": 2, "deepstack_visual_indexes": [0], "num_position_embeddings": 16}
    audio = {"num_mel_bins": MELS, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16}
    audio |= {"d_model": 16, "output_dim": 32, "downsample_hidden_size": 4, "n_window": 50, "n_window_infer": 800}
    config = transformers.Qwen3OmniMoeThinkerConfig(
        text_config=text, vision_config=vision, audio_config=audio, position_id_per_seconds=13
    )
    tokens = {"image": IMAGE, "video": VIDEO, "audio": AUDIO, "vision_start": START, "audio_start": AUDIO_START}
    config.update({f"{name}_token_id": token for name, token in tokens.items()} | {"pad_token_id": PAD})
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = transformers.Qwen3OmniMoeThinkerForConditionalGeneration._from_config(
            config, attn_implementation="sdpa"
        )
        for parameter in model.parameters():
            if parameter.dim() > 1:  # some releases leave the experts and the router empty
                torch.nn.init.normal_(parameter, std=0.2)
    return model.eval()
