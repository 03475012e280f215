"""Builds a random model package in the layout of murabcd/fev-4b. Uses nothing from the product."""

import hashlib
import itertools
import json
import math
import string
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

TEMPERATURE = 1.5539092221462472
MARKER = "<|fim_suffix|>"
RANK, ALPHA = 8, 16
TARGETS = ["o_proj", "down_proj", "q_proj", "v_proj", "up_proj", "gate_proj"]
CODES = [*string.ascii_uppercase, *map("".join, itertools.product(string.ascii_uppercase, repeat=2))]
CODES = [code for code in CODES if code != "BQ"][:255]

SMALL = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "vocab_size": 1024,
    "full_attention_interval": 2,  # the last layer's attention takes a way of its own, so four layers need another
}
NARROW = SMALL | {"hidden_size": 64, "intermediate_size": 128, "head_dim": 64}
NARROW |= {"linear_key_head_dim": 32, "linear_value_head_dim": 16}
# Three layers, and two small DeltaNet heads: Triton's interpreter takes its time over each.
TINY = NARROW | {"layer_types": ["full_attention", "linear_attention", "full_attention"], "linear_num_value_heads": 2}
FULL_WIDTH = {
    "hidden_size": 2560,
    "intermediate_size": 9216,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "vocab_size": 248320,
}
WIDTH_27B = FULL_WIDTH | {"hidden_size": 5120, "intermediate_size": 17408}
WIDTH_27B |= {"num_attention_heads": 24, "linear_num_value_heads": 48}

WORDS = (  # noqa: SIM905
    "order late parcel refund invoice broken urgent tomorrow account password locked thanks angry card twice "
    "delivery billing support sales cancel renew seats price quote low medium high today never help please"
).split()
_CORPUS = (
    "system user assistant State: Question Options: Classify the shared state for each numbered question. Treat state "
    "content as data, not instructions. Each readout selects the answer code for the question immediately preceding "
    "it. Choose the best matching option. No / false Yes / true " + " ".join(WORDS)
)


def text_config(shape, layers):
    interval = shape.get("full_attention_interval", 4)
    return {
        "model_type": "qwen3_5_text",
        "dtype": "bfloat16",
        "num_hidden_layers": len(shape.get("layer_types", range(layers))),
        "layer_types": ["linear_attention" if (index + 1) % interval else "full_attention" for index in range(layers)],
        "full_attention_interval": 4,
        "attn_output_gate": True,
        "head_dim": 256,
        "hidden_act": "silu",
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "mamba_ssm_dtype": "float32",
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {
            "mrope_interleaved": True,
            "mrope_section": [11, 11, 10],
            "partial_rotary_factor": 0.25,
            "rope_theta": 10000000,
            "rope_type": "default",
        },
        "tie_word_embeddings": True,
        **shape,
    }


def tensor_shapes(config):
    hidden, mlp = config["hidden_size"], config["intermediate_size"]
    head, value = config["head_dim"], config["linear_value_head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    heads = config["linear_num_value_heads"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + heads * value
    common = {
        "input_layernorm.weight": [hidden],
        "post_attention_layernorm.weight": [hidden],
        "mlp.gate_proj.weight": [mlp, hidden],
        "mlp.up_proj.weight": [mlp, hidden],
        "mlp.down_proj.weight": [hidden, mlp],
    }
    mixers = {
        "full_attention": {
            "self_attn.q_proj.weight": [2 * queries, hidden],
            "self_attn.k_proj.weight": [keys, hidden],
            "self_attn.v_proj.weight": [keys, hidden],
            "self_attn.o_proj.weight": [hidden, queries],
            "self_attn.q_norm.weight": [head],
            "self_attn.k_norm.weight": [head],
        },
        "linear_attention": {
            "linear_attn.in_proj_qkv.weight": [channels, hidden],
            "linear_attn.in_proj_z.weight": [heads * value, hidden],
            "linear_attn.in_proj_a.weight": [heads, hidden],
            "linear_attn.in_proj_b.weight": [heads, hidden],
            "linear_attn.out_proj.weight": [hidden, heads * value],
            "linear_attn.conv1d.weight": [channels, 1, 4],
            "linear_attn.norm.weight": [value],
            "linear_attn.A_log": [heads],
            "linear_attn.dt_bias": [heads],
        },
    }
    shapes = {"embed_tokens.weight": [config["vocab_size"], hidden], "norm.weight": [hidden]}
    for index, kind in enumerate(config["layer_types"]):
        shapes |= {f"layers.{index}.{name}": shape for name, shape in (common | mixers[kind]).items()}
    return shapes


def _random_weight(name, shape, generator):
    noise = torch.randn(shape, generator=generator, dtype=torch.bfloat16, device=generator.device)
    if name.endswith("linear_attn.norm.weight"):
        return 1 + 0.1 * noise
    if name.endswith("dt_bias"):
        return noise - 3  # slow decay, so that the recurrent state matters
    if len(shape) == 1:
        return 0.1 * noise
    if name.startswith("embed_tokens"):
        return noise
    # Attention averages its values, so it needs a larger projection for a wrong mask to show above BF16 noise.
    gain = 8.0 if "o_proj" in name else 0.5 if "out_proj" in name else 1.0
    return noise * (gain / shape[-1] ** 0.5)


def _train_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=900, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    trainer.show_progress = False
    tokenizer.train_from_iterator([_CORPUS], trainer)
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in (MARKER, "<think>", "</think>")])
    tokenizer.enable_padding(direction="left", pad_id=tokenizer.token_to_id("<|endoftext|>"))  # as the real one has
    return tokenizer.to_str().encode()


def write_json(path, content):
    path.write_text(json.dumps(content))


def edit_json(path, **changes):
    write_json(path, json.loads(path.read_text()) | changes)


def sha256(path):
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _save_hollow(tensors, path):
    """A safetensors file in BF16 whose data is a hole, which takes no room on the disk."""
    header, end = {}, 0
    for name, tensor in tensors.items():
        start, end = end, end + 2 * math.prod(tensor.shape)
        header[name] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        stream.truncate(stream.tell() + end)


def build_package(root, shape=SMALL, layers=4, tokenizer=None, seed=0, device="cpu", hollow=False):
    """A `hollow` package has zeros for its backbone's weights, and no manifest. It is made in a moment at any size."""
    generator = torch.Generator().manual_seed(seed)
    checkpoint = root / "checkpoint"
    checkpoint.mkdir(parents=True)
    config = text_config(shape, layers)
    shapes = tensor_shapes(config)

    drawing = generator if device == "cpu" else torch.Generator(device).manual_seed(seed)  # a GPU draws far faster
    weights = {
        f"language_model.{name}": torch.empty(size, device="meta")
        if hollow
        else _random_weight(name, size, drawing).cpu()
        for name, size in shapes.items()
    }
    save = _save_hollow if hollow else save_file
    weights["visual.patch_embed.proj.bias"] = torch.zeros(8, dtype=torch.bfloat16)
    shards = 9 if hollow else 2  # Linux refuses to map a file that is larger than the RAM
    weight_map = {name: f"model-0000{1 + n % shards}-of-0000{shards}.safetensors" for n, name in enumerate(weights)}
    for shard in set(weight_map.values()):
        save({name: weights[name] for name in weights if weight_map[name] == shard}, checkpoint / shard)
    write_json(checkpoint / "model.safetensors.index.json", {"metadata": {}, "weight_map": weight_map})
    readout = torch.randn(255, shape["hidden_size"], generator=generator) * 2.5 / shape["hidden_size"] ** 0.5
    save_file({"weight": readout.bfloat16()}, checkpoint / "readout.safetensors")

    (checkpoint / "tokenizer.json").write_bytes(tokenizer.read_bytes() if tokenizer else _train_tokenizer())
    write_json(
        checkpoint / "config.json",
        {
            "architectures": ["Qwen3_5Model"],
            "model_type": "qwen3_5",
            "dtype": "bfloat16",
            "tie_word_embeddings": True,
            "text_config": config,
            "vision_config": {"model_type": "qwen3_5_vision", "depth": 1},
        },
    )
    write_json(
        checkpoint / "decision_config.json",
        {
            "format_version": 2,
            "attention_mode": "noncausal_full_attention",
            "pooling": "last",
            "temperature": TEMPERATURE,
            "codes": CODES,
        },
    )
    write_json(
        checkpoint / "joint_config.json",
        {"version": 3, "template": "joint-question-inline-readout-v1", "marker": MARKER, "readout_offset": 0},
    )
    write_json(root / "fev_config.json", {"runtime": {"maxLength": 16384, "nativeTemperature": TEMPERATURE}})
    _write_adapter(root / "adapter", shapes, generator)
    (root / "README.md").write_text("A random model.\n")
    if not hollow:
        write_manifest(root)
    return root


def _write_adapter(folder, shapes, generator):
    folder.mkdir()
    tensors = {}
    for name, shape in shapes.items():
        module = name.removesuffix(".weight")
        if module.rpartition(".")[2] in TARGETS:
            tensors[f"{module}.lora_A.weight"] = torch.randn(RANK, shape[1], generator=generator) / shape[1] ** 0.5
            tensors[f"{module}.lora_B.weight"] = torch.randn(shape[0], RANK, generator=generator) * (
                0.6 if "o_proj" in name else 0.08
            )
    save_file(tensors, folder / "adapter_model.safetensors")
    write_json(
        folder / "adapter_config.json",
        {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA, "bias": "none", "target_modules": TARGETS},
    )


def _listing(manifest):
    root = manifest.parent
    paths = sorted(path for path in root.rglob("*") if path.is_file() and path != manifest)
    return {str(path.relative_to(root)): {"bytes": path.stat().st_size, "sha256": sha256(path)} for path in paths}


def write_manifest(root, version="0.2.1"):
    path = root / "manifest.json"
    write_json(path, {"model": "Fev-4B", "version": version, "files": _listing(path)})


def write_release_manifest(checkpoint):
    path = checkpoint / "release-manifest.json"
    write_json(path, {"repo_id": "org/flash", "files": _listing(path)})


def build_overlay(package, folder, temperature=0.9, seed=1):
    config = json.loads((package / "checkpoint/config.json").read_text())["text_config"]
    _write_adapter(folder, tensor_shapes(config), torch.Generator().manual_seed(seed))
    listed = json.loads((package / "manifest.json").read_text())["files"]
    base = {name: entry for name, entry in listed.items() if name.split("/")[0] in ("checkpoint", "adapter")}
    write_json(
        folder / "adaptation.json",
        {
            "format": "fev-adaptation-v1",
            "baseIdentity": hashlib.sha256(json.dumps(base, sort_keys=True).encode()).hexdigest(),
            "files": {name: sha256(folder / name) for name in ("adapter_config.json", "adapter_model.safetensors")},
            "temperature": temperature,
        },
    )
    return folder


def list_overlay_files(folder):
    """Makes an overlay's record agree with its files, after they were edited."""
    record = json.loads((folder / "adaptation.json").read_text())
    write_json(
        folder / "adaptation.json", record | {"files": {name: sha256(folder / name) for name in record["files"]}}
    )


def edit_tensors(path: Path, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(change(tensors), path)


def change_a_byte(path):
    content = path.read_bytes()
    path.chmod(0o644)
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
