"""Convert a merged model to GGUF with llama.cpp's own tools."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from transformers import AutoTokenizer

from kit.core.errors import KitError, say
from kit.store.export import ollama
from kit.store.folder import exporting, replacing, starts_with

CONVERTER, QUANTIZER = "convert_hf_to_gguf.py", "llama-quantize"
# The converter writes these itself. The rest are made from a 16-bit file by the quantizer.
DIRECT = ("q8_0", "f16", "bf16")
QUANTIZED = ("q6_k", "q5_k_m", "q5_k_s", "q5_0", "q4_k_m", "q4_k_s", "q4_0", "q3_k_l", "q3_k_m", "q3_k_s", "q2_k")
REMEDIES = {
    CONVERTER: "Run `git clone --depth 1 https://github.com/ggml-org/llama.cpp`, and set LLAMA_CPP to that folder.",
    QUANTIZER: 'Install or build llama.cpp and put its programs on PATH, or use quantization="q8_0", which needs none.',
}


def to_gguf(merged: Path, out: Path, *, quantization: str = "q8_0") -> Path:
    """Write the model in `merged` to the file `out`, with an Ollama Modelfile beside it, and return `out`."""
    quantization, out = quantization.lower(), out.expanduser().absolute()
    modelfile = out.with_name("Modelfile")
    if quantization not in DIRECT + QUANTIZED:
        raise KitError(f'There is no quantization "{quantization}". Choose from {", ".join(DIRECT + QUANTIZED)}.')
    if out.suffix != ".gguf":
        raise KitError(f"{out} does not end in .gguf. Name a file that does, such as model.gguf.")
    for path, signature in ((out, b"GGUF"), (modelfile, ollama.HEADER.encode())):
        if path.exists() and not starts_with(path, signature):
            raise KitError(f"{path} exists and is not from an earlier export. Move it away, or choose another place.")
    converter = find_tool(CONVERTER)
    quantizer = find_tool(QUANTIZER) if quantization in QUANTIZED else None

    tokenizer = AutoTokenizer.from_pretrained(merged)
    ends = json.loads((merged / "generation_config.json").read_bytes()).get("eos_token_id") or []
    text = ollama.modelfile(out.name, tokenizer, ends if isinstance(ends, list) else [ends])
    share = 1.5 if quantizer else 0.6 if quantization == "q8_0" else 1.05
    size = sum(path.stat().st_size for path in merged.glob("model*.safetensors"))
    with exporting(out, int(size * share)) as result:
        _run(sys.executable, converter, merged, "--outfile", result, "--outtype", "bf16" if quantizer else quantization)
        if quantizer:
            with replacing(result) as smaller:
                _run(quantizer, result, smaller, quantization)
        modelfile.write_text(text, encoding="utf-8")
    if "\nTEMPLATE " not in text:
        say(f"The model has no chat template that Ollama can be given. Add a TEMPLATE to {modelfile} to chat with it.")
    return out


def find_tool(name: str) -> Path:
    """One of llama.cpp's tools: from the folder LLAMA_CPP, from PATH, or from the copy that Unsloth keeps."""

    def within(folder: str | None) -> list[Path]:
        return [Path(folder, place).expanduser() for place in ("", "bin", "build/bin")] if folder else []

    unsloth = os.environ.get("UNSLOTH_LLAMA_CPP_PATH", "~/.unsloth/llama.cpp")
    for folder in [*within(os.environ.get("LLAMA_CPP")), *map(Path, os.get_exec_path()), *within(unsloth)]:
        if shutil.which(name, path=folder) or (name == CONVERTER and os.path.isfile(folder / name)):
            return (folder / name).absolute()
    raise KitError(f"GGUF export needs llama.cpp's {name}, which is not in LLAMA_CPP or on PATH. {REMEDIES[name]}")


def _run(*command: str | Path) -> None:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8", errors="replace")
    if done.returncode:
        tail = "\n".join(done.stdout.strip().splitlines()[-5:])
        remedy = "Install the missing package" if "ModuleNotFoundError" in tail else "A newer llama.cpp may be needed"
        raise KitError(f"llama.cpp failed with status {done.returncode}. {remedy}. Its last words:\n{tail}")
