"""Tiny models for llama.cpp: GGUF files from the gguf package's writer, and folders from transformers."""

import functools
import json
import subprocess
import tempfile
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np

from support.llama_cpp import program

MIXES = ["q4_k_m", "q4_k_s", "q5_k_m", "q5_k_s", "q3_k_m", "q2_k", "q6_k", "q8_0", "q4_0"]
MIXES += ["q3_k_s", "q3_k_l", "q4_1", "q5_0", "q5_1"]


def run(name, *arguments, input=None):
    done = subprocess.run([program(name), *map(str, arguments)], input=input, capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout


def shapes_of(layers=2, width=256, inner=256, experts=0, is_tied=False, attention=("q", "k", "v", "output")):
    """llama-quantize looks only at names and widths, so the matrices have few rows."""
    shapes = {"token_embd.weight": (5, width), "output_norm.weight": (width,)}
    shapes |= {} if is_tied else {"output.weight": (5, width)}
    for layer in range(layers):
        block = {"attn_norm": (width,), **{f"attn_{name}": (2, width) for name in attention}}
        block |= {"ffn_up_shexp": (2, width), "ffn_down_shexp": (2, inner)} if experts else {}
        block |= {"ffn_gate_inp": (experts, width)} if experts else {}
        stack, end = ((experts,), "_exps") if experts else ((), "")
        block |= {f"ffn_gate{end}": (*stack, 2, width), f"ffn_down{end}": (*stack, 2, inner)}
        shapes |= {f"blk.{layer}.{name}.weight": shape for name, shape in block.items()}
    return shapes


def save_gguf(path, shapes, architecture="llama", heads=8, kv_heads=8, dtype=np.float16, edit=None, **splitting):
    """`shapes` may also hold arrays. `edit` is given the writer, to add metadata."""
    writer, generator = gguf.GGUFWriter(path, architecture, **splitting), np.random.default_rng(0)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_block_count(1 + max((int(name.split(".")[1]) for name in shapes if name.startswith("blk.")), default=0))
    writer.add_context_length(64)
    writer.add_embedding_length(256)
    writer.add_feed_forward_length(256)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_eps(1e-5)
    writer.add_layer_norm_rms_eps(1e-5)
    if router := shapes.get("blk.0.ffn_gate_inp.weight"):
        writer.add_expert_count(router[0])
        writer.add_expert_used_count(2)
    writer.add_token_list(["a", "", "é", b"\xff", "e"])
    if edit:
        edit(writer)
    for name, given in shapes.items():
        values = given
        if isinstance(given, tuple):
            values = generator.normal(0, 0.05, given).astype(dtype if len(given) > 1 else np.float32)
        is_bfloat16 = values.dtype == ml_dtypes.bfloat16
        writer.add_tensor(name, values, raw_dtype=gguf.GGMLQuantizationType.BF16 if is_bfloat16 else None)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def types_in(path):
    return {tensor.name: tensor.tensor_type.name.lower() for tensor in gguf.GGUFReader(path).tensors}


def metadata_in(path):
    fields = gguf.GGUFReader(path).fields
    return {key: field.contents() for key, field in fields.items() if not key.startswith("GGUF.")}


_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_REST = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
# For each of llama.cpp's names: the pattern in the publisher's tokenizer.json, and its ignore_merges.
PRE_TOKENIZERS = {
    "llama-bpe": (_WORDS + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _REST, True),
    "smaug-bpe": (_WORDS + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _REST, False),
    "qwen2": (_WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _REST, False),
    "tekken": (
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?"
        r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _REST,
        True,
    ),
    "smollm": (None, False),
    "gpt-2": (None, False),
}
AWKWARD_TEXT = (
    "  Hello,  world!\n\n\n\t\tI'VE said it's 1234567.89 or   42, we'll see'T camelCaseHTTPServer x86_64 \r\n \r\n"
    "naïve déjà Straße Привет, мир! 你好世界123号 こんにちは 한국어 مرحبا ٣٤٥ ²½ "
    "🦙🦙 👩\u200d👩\u200d👧 \u00a0\u2003 end.\n"
    "a/b//c:/\n/d ...!!!??? '''\"\"\" \\n <|end|><think> x<|end|>\n<|nothing|> <think  def f(x):\n    return x**2   "
)
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"


@functools.cache
def _merges():
    """Trained on text that is not cut into words, so that any cut in the wrong place changes the tokens."""
    import tokenizers

    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    pieces = [AWKWARD_TEXT[at : at + 3] for at in range(len(AWKWARD_TEXT))]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=760, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(pieces, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    # No merge makes this token, so it shows whether merges are skipped.
    return model["vocab"] | {"Ġreturn": len(model["vocab"])}, list(map(tuple, model["merges"]))


def save_tokenizer(folder, name, adds_bos=False):
    import tokenizers
    import transformers
    from tokenizers import pre_tokenizers

    pattern, ignores_merges = PRE_TOKENIZERS[name]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(*_merges(), ignore_merges=ignores_merges))
    steps = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")] if pattern else []
    steps += [pre_tokenizers.Digits(individual_digits=True)] * (name == "smollm")
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pattern))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), tokenizers.decoders.ByteLevel()
    if name == "qwen2":
        tokenizer.normalizer = tokenizers.normalizers.NFC()
    tokenizer.add_special_tokens(["<|start|>", "<|end|>"])
    tokenizer.add_tokens(["<think>"])
    if adds_bos:
        start = [("<|start|>", tokenizer.token_to_id("<|start|>"))]
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<|start|> $A", special_tokens=start)
    specials = {"bos_token": "<|start|>", "eos_token": "<|end|>", "pad_token": "<|end|>", "unk_token": "<|end|>"}
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=TEMPLATE, **specials)
    wrapped.save_pretrained(folder)


def save_model(folder, model_type="llama", pre_tokenizer="llama-bpe", dtype="float32", **settings):
    """Its weights are large enough for positions to matter, and no norm or bias has its neutral value."""
    import torch
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 770}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 1024}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **sizes | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        spread = 0.3 if parameter.ndim == 1 else 1.3 / parameter.shape[1] ** 0.5
        parameter.data.normal_(float("norm" in name), spread)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    save_tokenizer(folder, pre_tokenizer, adds_bos=pre_tokenizer in ("llama-bpe", "tekken"))


def edit_json(path, edit):
    """`edit` changes the object, or has new values for some of its keys."""
    value = json.loads(Path(path).read_bytes())
    edit(value) if callable(edit) else value.update(edit)
    Path(path).write_text(json.dumps(value), "utf-8")


def tokens_in_llama_cpp(path, text):
    options = "--ids", "--stdin", "--no-escape", "--log-disable"
    return json.loads(run("llama-tokenize", "-m", path, *options, input=text.encode()))


def logits_in_llama_cpp(path, text):
    """Those of the token that follows the text."""
    with tempfile.TemporaryDirectory() as folder:
        options = "-t", 1, "-c", 512, "-fa", "off", "-ctk", "f32", "-ctv", "f32", "--no-warmup", "--device", "none"
        run("llama-debug", "-m", path, "-p", text, *options, "--save-logits", "--logits-output-dir", folder)
        return np.fromfile(Path(folder, f"llamacpp-{Path(path).stem}.bin"), np.float32)


def logits_in_transformers(folder, text):
    import torch
    import transformers

    tokens = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids
    with torch.no_grad():
        return (
            transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(tokens).logits[0, -1].numpy()
        )
