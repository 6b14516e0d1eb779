"""Converts SmolLM2's published weights to the 8-bit GGUF file that llama.cpp reads, with numpy alone."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

SOURCES = ("config.json", "tokenizer.json", "model.safetensors")

_Q8_0 = gguf.GGMLQuantizationType.Q8_0


def convert(folder: Path, target: Path, progress: Callable[..., Iterable[Any]]) -> None:
    """Write `target` from the `SOURCES` in `folder`, holding one tensor in memory at a time."""
    config_file, tokenizer_file, weights_file = (folder / name for name in SOURCES)
    config = json.loads(config_file.read_bytes())
    tensors = _read_bfloat16(weights_file)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])

    writer = gguf.GGUFWriter(target, "llama")
    _add_architecture(writer, config)
    _add_vocabulary(writer, config, json.loads(tokenizer_file.read_bytes()))
    for source_name, bits in tensors.items():
        name = names[source_name.removesuffix(".weight")] + ".weight"
        if bits.ndim == 1:
            writer.add_tensor_info(name, bits.shape, np.dtype(np.float32), bits.size * 4)
        else:
            rows, width = gguf.quant_shape_to_byte_shape(bits.shape, _Q8_0)
            writer.add_tensor_info(name, (rows, width), np.dtype(np.uint8), rows * width, _Q8_0)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, bits in progress(tensors.items(), desc="Converting the model", unit=" tensors"):
            writer.write_tensor_data(_encode(name, bits, config["num_attention_heads"]))
    finally:
        writer.close()


def _read_bfloat16(path: Path) -> dict[str, NDArray[np.uint16]]:
    """Map a safetensors file. numpy has no bfloat16, so the values come as their bits."""
    file = np.memmap(path, mode="r")
    header_end = 8 + int.from_bytes(file[:8].tobytes(), "little")
    header, data = json.loads(file[8:header_end].tobytes()), file[header_end:]
    return {
        name: data[slice(*entry["data_offsets"])].view(np.uint16).reshape(entry["shape"])
        for name, entry in header.items()
        if name != "__metadata__"
    }


def _encode(name: str, bits: NDArray[np.uint16], heads: int) -> NDArray[Any]:
    if name.endswith(("q_proj.weight", "k_proj.weight")):
        # Transformers rotates the two halves of a head against each other, llama.cpp neighbouring rows.
        bits = bits.reshape(heads, 2, -1, bits.shape[1]).swapaxes(1, 2).reshape(bits.shape)
    values = np.left_shift(np.asarray(bits), 16, dtype=np.uint32).view(np.float32)
    return values if values.ndim == 1 else gguf.quantize(values, _Q8_0)


def _add_architecture(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def _add_vocabulary(writer: gguf.GGUFWriter, config: dict[str, Any], tokenizer: dict[str, Any]) -> None:
    ids = tokenizer["model"]["vocab"]
    tokens = sorted(ids, key=ids.get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if t in special else gguf.TokenType.NORMAL for t in tokens]
    )
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
