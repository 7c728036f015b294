import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest
import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, processors
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import kit
from kit.core.errors import KitError
from kit.store.export.gguf import CONVERTER, QUANTIZER, find_tool, to_gguf
from kit.store.export.merge import merge
from kit.store.export.ollama import go_template
from tests.store.export.test_merge import PROBE, scores

TEMPLATE = "<s>{% for m in messages %}[{{ m.role }}]{{ m.content }}<end>{% endfor %}[assistant]"
TURNS = (
    '{{ range .Messages }}{{ if eq .Role "user" }}{{ .Content }}{{ else if eq .Role "assistant" }}'
    "<end>[assistant]{{ .Content }}<end>[user]{{ end }}{{ end }}<end>[assistant]"
)


def tokenizer_with(template, adds_start=True):
    words = Tokenizer(models.WordLevel({"a": 0, "<s>": 1, "<end>": 2, "</s>": 3}, "a"))
    if adds_start:
        words.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>", eos_token="<end>", chat_template=template)


@pytest.fixture
def merged(tmp_path):
    folder = tmp_path / "merged"
    tokenizer_with(TEMPLATE).save_pretrained(folder)
    (folder / "config.json").write_text("{}")
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 3]}')
    (folder / "model.safetensors").write_text("weights")
    return folder


@pytest.fixture
def tools(tmp_path, monkeypatch):
    """Stand-ins for llama.cpp's two tools, which write down what they were asked for."""
    folder = tmp_path / "llama.cpp"
    (folder / "build/bin").mkdir(parents=True)
    (folder / CONVERTER).write_text("from sys import argv\nopen(argv[3], 'w').write('GGUF ' + argv[5])")
    quantizer = folder / "build/bin" / QUANTIZER
    script = "from sys import argv\nopen(argv[2], 'w').write(open(argv[1]).read() + ' ' + argv[3])"
    quantizer.write_text(f"#!{sys.executable}\n{script}")
    quantizer.chmod(0o755)
    monkeypatch.setenv("LLAMA_CPP", str(folder))
    for name in ("PATH", "UNSLOTH_LLAMA_CPP_PATH"):
        monkeypatch.setenv(name, str(tmp_path / "absent"))
    return folder


def test_the_file_and_its_modelfile_are_written_and_can_be_replaced(merged, tools, tmp_path):
    out = tmp_path / "new/model.gguf"
    assert to_gguf(merged, out).read_text() == "GGUF q8_0"
    assert to_gguf(merged, out, quantization="Q4_K_M").read_text() == "GGUF bf16 q4_k_m"
    assert sorted(os.listdir(out.parent)) == ["Modelfile", "model.gguf"]
    lines = out.with_name("Modelfile").read_text().splitlines()
    assert {"FROM ./model.gguf", 'PARAMETER stop "<end>"', 'PARAMETER stop "</s>"'} < set(lines)
    system = "{{ if .System }}[system]{{ .System }}<end>[user]{{ else }}[user]{{ end }}"
    assert f'TEMPLATE """{system}{TURNS}"""' in lines


def test_templates_of_other_kinds():
    assert "{{ else }}<s>[user]" in go_template(tokenizer_with(TEMPLATE, adds_start=False))
    no_system = "{% if messages[0].role == 'system' %}{{ raise_exception('No') }}{% endif %}"
    assert "[user]{{ .System }}\n\n{{ else }}" in go_template(tokenizer_with(no_system + TEMPLATE))
    assert '{{ else }}{{ "{{" }}{{ "\\x22" }}<s>' in go_template(tokenizer_with("{{ '{{\"' }}" + TEMPLATE))
    assert go_template(tokenizer_with("{{ messages[-1].content }}")) is None
    assert go_template(tokenizer_with(None)) is None


@pytest.mark.parametrize("setting", ["PATH", "UNSLOTH_LLAMA_CPP_PATH"])
def test_where_the_tools_are_found(tools, monkeypatch, setting):
    monkeypatch.delenv("LLAMA_CPP")
    with pytest.raises(KitError, match="git clone"):
        find_tool(CONVERTER)
    monkeypatch.setenv(setting, str(tools))
    assert find_tool(CONVERTER) == tools / CONVERTER


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("llama.cpp/build/bin/llama-quantize", None, "needs none"),
        ("llama.cpp/convert_hf_to_gguf.py", "import absent_package", "(?s)Install the missing.*absent_package"),
        ("out/model.gguf", "mine", "not from an earlier export"),
        ("out/Modelfile", "FROM mine", "not from an earlier export"),
    ],
)
def test_a_refusal_leaves_everything_as_it_was(merged, tools, tmp_path, file, content, message):
    out = to_gguf(merged, tmp_path / "out/model.gguf")
    if content is None:
        (tmp_path / file).unlink()
    else:
        (tmp_path / file).write_text(content)
    before = {path: path.read_bytes() for path in out.parent.iterdir()}
    with pytest.raises(KitError, match=message):
        to_gguf(merged, out, quantization="q4_k_m")
    assert {path: path.read_bytes() for path in out.parent.iterdir()} == before


def test_bad_arguments_are_refused(merged, tmp_path):
    with pytest.raises(KitError, match="Choose from q8_0"):
        to_gguf(merged, tmp_path / "model.gguf", quantization="4bit")
    with pytest.raises(KitError, match="does not end in"):
        to_gguf(merged, merged)


CHATS = [
    [{"role": "user", "content": "What is the capital of France?"}],
    [
        {"role": "system", "content": "You review adverts. Answer in one sentence."},
        {"role": "user", "content": "Advert: Fresh bread, baked daily. Is it safe?"},
        {"role": "assistant", "content": "Yes, it is safe."},
        {"role": "user", "content": "Advert: This pill cures all diseases. Is it safe?"},
    ],
    # The verdict turn of an ad review.
    (task := kit.tasks.ad_review("easy"))
    .env()
    .reset(task.test[1] | {"setup_actions": ["query_regulations", *task.test[1]["needs"], "submit_audit"]}),
]
NEW_TOKENS = 24


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """A real merged model's GGUF file, and each chat's prompt length and greedy answer in transformers."""
    try:
        find_tool(CONVERTER)
    except KitError as error:
        pytest.skip(str(error))
    folder = tmp_path_factory.mktemp("real")
    merged = Path(os.environ.get("KIT_TEST_MERGED", folder / "merged"))
    if "KIT_TEST_MERGED" not in os.environ:
        base = "HuggingFaceTB/SmolLM2-135M-Instruct"
        torch.manual_seed(0)
        model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), LoraConfig(target_modules="all-linear"))
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(parameter, std=0.02)
        model.save_pretrained(folder / "adapter", save_embedding_layers=False)
        AutoTokenizer.from_pretrained(base).save_pretrained(folder / "adapter")
        logits = model.eval()(torch.tensor([PROBE])).logits[0]
        merge(folder / "adapter", merged, base=base, revision=None, probe=PROBE, trained_logprobs=scores(logits))
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(merged, dtype="float32"),
        AutoTokenizer.from_pretrained(merged),
    )
    answers = []
    for chat in CHATS:
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        length = inputs["input_ids"].shape[1]
        ids = model.generate(**inputs, do_sample=False, max_new_tokens=NEW_TOKENS)[0, length:]
        answers.append((length, tokenizer.decode(ids, skip_special_tokens=True).strip()))
    return to_gguf(merged, folder / "model.gguf", quantization="f16"), answers


@contextmanager
def serving(program, arguments, env):
    """Run a server on a free port, which fills {port} in the settings, and yield a client once it answers."""
    if not shutil.which(program):
        pytest.skip(f"{program} is not on PATH")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env = os.environ | {name: value.format(port=port) for name, value in env.items()}
    server = subprocess.Popen([program, *arguments], env=env)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False) as client:
            for _ in range(600):
                with suppress(httpx.TransportError):
                    if client.get("/v1/models").is_success:
                        break
                time.sleep(0.2)
            yield client, env
    finally:
        server.terminate()
        server.wait()


@pytest.mark.slow
def test_llama_cpp_answers_as_the_merged_model_does(real):
    gguf, answers = real
    with serving("llama-server", ["-m", gguf, "-t", "1", "-c", "512"], {"LLAMA_ARG_PORT": "{port}"}) as (client, _):
        for chat, answer in zip(CHATS, answers, strict=True):
            request = {"messages": chat, "temperature": 0, "max_tokens": NEW_TOKENS}
            reply = client.post("/v1/chat/completions", json=request).json()
            assert (reply["usage"]["prompt_tokens"], reply["choices"][0]["message"]["content"].strip()) == answer


@pytest.mark.slow
def test_ollama_answers_as_the_merged_model_does(real, tmp_path):
    gguf, answers = real
    settings = {"OLLAMA_HOST": "127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1", "HOME": str(tmp_path)}
    with serving("ollama", ["serve"], settings | {"OLLAMA_MODELS": str(tmp_path / "models")}) as (client, env):
        subprocess.run(["ollama", "create", "merged"], cwd=gguf.parent, env=env, check=True)
        options = {"temperature": 0, "num_predict": NEW_TOKENS, "num_thread": 1}
        for chat, answer in zip(CHATS, answers, strict=True):
            request = {"model": "merged", "messages": chat, "stream": False, "options": options}
            reply = client.post("/api/chat", json=request).json()
            assert (reply["prompt_eval_count"], reply["message"]["content"].strip()) == answer
