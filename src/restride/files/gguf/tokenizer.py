"""The metadata for a folder's byte-level BPE tokeniser, and for its chat templates."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import Keys, TokenType

from restride.files.folder import read_json
from restride.files.gguf.architectures import unproved
from restride.files.gguf.header import Field, Metadata

Json = dict[str, Any]

_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_CONTRACTIONS_AND_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
_LLAMA3 = _CONTRACTIONS_AND_WORDS + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_QWEN2 = _CONTRACTIONS_AND_WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_TEKKEN = _CASED_WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES
# llama.cpp knows each way of cutting text into words by a name. The key is the steps of tokenizer.json's
# pre_tokenizer, and whether a word that is itself a token skips the merges.
_PRE_TOKENIZERS = {
    ((_LLAMA3, "bytes"), True): "llama-bpe",
    ((_LLAMA3, "bytes"), False): "smaug-bpe",
    ((_QWEN2, "bytes"), False): "qwen2",
    ((_TEKKEN, "bytes"), True): "tekken",
    (("digits", "words and bytes"), False): "smollm",
    (("words and bytes",), False): "gpt-2",
}
_TOKENIZER_CLASSES = "TokenizersBackend", "PreTrainedTokenizer", "GPT2Tokenizer", "LlamaTokenizer", "Qwen2Tokenizer"
_SPECIAL_KEYS = {
    "bos": Keys.Tokenizer.BOS_ID,
    "eos": Keys.Tokenizer.EOS_ID,
    "unk": Keys.Tokenizer.UNK_ID,
    "sep": Keys.Tokenizer.SEP_ID,
    "pad": Keys.Tokenizer.PAD_ID,
    "mask": Keys.Tokenizer.MASK_ID,
}
# Beside eos, a file can name two tokens that end a reply.
_END_KEYS = Keys.Tokenizer.EOT_ID, Keys.Tokenizer.EOM_ID
# llama.cpp ends a reply at these without being told.
_KNOWN_ENDS = "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>"
_TEKKEN_NOTE = (
    "llama.cpp only approximates how Tekken cuts text into words: beside combining marks, as in Hindi or Thai, and "
    "inside words of mixed case outside ASCII, its tokens may differ from transformers'."
)
_MAX_TEMPLATE_BYTES = 16 << 20


class Vocabulary(NamedTuple):
    metadata: Metadata
    notes: list[str]


def read(folder: Path, config: Json, size: int) -> Vocabulary:
    """`size` is the number of rows of the embedding, which may be more than there are tokens."""
    if not (path := folder / "tokenizer.json").exists():
        raise unproved(folder, "no tokenizer.json", "one of byte-level BPE, as transformers' save_pretrained writes")
    tokenizer, settings = read_json(path), _optional_json(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:
        settings |= _optional_json(folder / "special_tokens_map.json")
    notes: list[str] = []
    try:
        pre_tokenizer = _pre_tokenizer(path, tokenizer, settings, config, notes)
        tokens, types = _tokens(path, tokenizer, settings, size, notes)
        merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in tokenizer["model"]["merges"]]
        if any(merge.count(" ") != 1 for merge in merges):
            raise unproved(path, "a merge that is not of two tokens without spaces", "byte-level BPE")
        values = {
            Keys.Tokenizer.MODEL: "gpt2",
            Keys.Tokenizer.PRE: pre_tokenizer,
            Keys.Tokenizer.LIST: tokens,
            Keys.Tokenizer.TOKEN_TYPE: types,
            Keys.Tokenizer.MERGES: merges,
            **_special_tokens(path, tokenizer, settings, config, tokens, notes),
            **_chat_templates(folder, settings),
        }
        return Vocabulary({key: Field.of(value) for key, value in values.items()}, notes)
    except (LookupError, TypeError, AttributeError, UnicodeError) as error:
        raise ValueError(f"the tokeniser in {folder} is damaged: {error!r:.200}") from None


def _optional_json(path: Path) -> Json:
    return read_json(path) if path.exists() else {}


def _members(step: Json | None, key: str) -> list[Json]:
    """The steps of a Sequence, or the one step."""
    return [] if step is None else step[key] if step["type"] == "Sequence" else [step]


def _pre_tokenizer(path: Path, tokenizer: Json, settings: Json, config: Json, notes: list[str]) -> str:
    model = tokenizer["model"]
    steps = tuple(map(_step_name, _members(tokenizer.get("pre_tokenizer"), "pretokenizers")))
    if model.get("type", "BPE") != "BPE" or not steps or not steps[-1].endswith("bytes"):
        raise unproved(path, "another kind of tokeniser, such as SentencePiece", "byte-level BPE with no prefix space")
    for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback"):
        if model.get(key):
            raise unproved(path, f"{key!r}: {model[key]!r:.50}", "none")
    # llama.cpp drops a byte that has no token.
    if model.get("unk_token") and sum(len(token) == 1 for token in model["vocab"]) < 256:
        raise unproved(path, "an unk_token in place of some bytes", "a token for every byte")
    for step in _members(tokenizer.get("normalizer"), "normalizers"):
        if step["type"] != "NFC":
            raise unproved(path, f"the normalizer {step['type']!r:.50}", "NFC or none")
    name = _PRE_TOKENIZERS.get((steps, bool(model.get("ignore_merges"))))
    if name is None:
        raise unproved(path, "a pre_tokenizer of its own", "that of Llama 3, Qwen2, Mistral's Tekken, SmolLM or GPT-2")
    its_class = _class_of(path.parent, settings, config)
    is_harmless = {"add_prefix_space": its_class == "LlamaTokenizer", "fix_mistral_regex": name == "tekken"}
    for key in ("add_prefix_space", "split_special_tokens", "fix_mistral_regex"):
        if settings.get(key) and not is_harmless.get(key):
            raise unproved(path.with_name("tokenizer_config.json"), f"{key!r}: true", "false")
    # transformers 5 builds these two classes with their own way of cutting words. For Mistral it uses neither.
    if config["model_type"] != "mistral":
        if its_class == "Qwen2Tokenizer" and name != "qwen2":
            notes.append(f"Text is cut into words as Qwen2 does, since transformers overrules {path.name} here.")
            return "qwen2"
        if its_class == "GPT2Tokenizer" and name not in ("gpt-2", "smollm"):
            notes.append(f"Text is cut into words as {path.name} says. transformers 5 cuts it as GPT-2 does instead.")
    notes += [_TEKKEN_NOTE] * (name == "tekken")
    return name


def _class_of(folder: Path, settings: Json, config: Json) -> str:
    default = "Qwen2Tokenizer" if config["model_type"] == "qwen3" else "TokenizersBackend"
    name: str = (settings.get("tokenizer_class") or config.get("tokenizer_class") or default).removesuffix("Fast")
    if name not in _TOKENIZER_CLASSES or settings.get("auto_map"):
        raise unproved(folder, f"the tokeniser class {name!r:.50}", "one that needs no code of its own")
    return "Qwen2Tokenizer" if config["model_type"] == "qwen2" else name


def _step_name(step: Json) -> str:
    match step:
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated", "invert": False}:
            return pattern
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "words and bytes" if step.get("use_regex", True) else "bytes"
    return "unknown"


def _content(token: str | Json | None) -> str | None:
    return token["content"] if isinstance(token, dict) else token


def _added_tokens(path: Path, tokenizer: Json, settings: Json) -> list[Json]:
    """From all the files that list them. A later entry overrules an earlier one."""
    own = tokenizer.get("added_tokens") or []
    if "added_tokens_decoder" not in settings:
        older = _optional_json(path.with_name("added_tokens.json"))
        return [*({"content": content, "id": id} for content, id in older.items()), *own]
    listed = (settings["added_tokens_decoder"] or {}).items()
    return [*own, *(token | {"id": int(id) if id.isdecimal() and len(id) < 10 else id} for id, token in listed)]


def _tokens(path: Path, tokenizer: Json, settings: Json, size: int, notes: list[str]) -> tuple[list[str], np.ndarray]:
    ids: dict[str, int] = dict(tokenizer["model"]["vocab"])
    added = _added_tokens(path, tokenizer, settings)
    for token in added:
        if ids.setdefault(token["content"], token["id"]) != token["id"]:
            raise ValueError(f"{path} gives the token {token['content']!r:.50} two ids: expected one")
        for key in ("lstrip", "rstrip", "single_word"):
            if token.get(key):
                raise unproved(path, f"{key} on the token {token['content']!r:.50}", "tokens that match as they are")
    tokens, types = [""] * size, np.full(size, TokenType.NORMAL)
    for text, id in ids.items():
        if type(id) is not int or not 0 <= id < size or tokens[id] or not text or "\0" in text:
            raise ValueError(
                f"{path} gives the token {text!r:.50} the id {id!r:.50}: expected text, with an id of its own below "
                f"the model's vocab_size of {size}"
            )
        tokens[id] = text
    for token in added:
        # llama.cpp needs markers such as <|fim_prefix|> to be control tokens, whatever the file calls them.
        is_control = token.get("special") or re.fullmatch(r"<[|\uff5c].*[|\uff5c]>", token["content"])
        types[token["id"]] = TokenType.CONTROL if is_control else TokenType.USER_DEFINED
    # transformers makes a special token of each that the settings name, even from the plain vocabulary.
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    named = [settings.get(f"{role}_token") for role in _SPECIAL_KEYS]
    contents = map(_content, (*named, *(extra.values() if isinstance(extra, dict) else extra)))
    special = list(filter(None, contents))
    types[[ids[content] for content in special if content in ids]] = TokenType.CONTROL
    if unknown := [content for content in special if content not in ids]:
        notes.append(f"The special token {unknown[0]!r:.50} has no id in {path.name}, so llama.cpp takes it for text.")
    for id in (id for id, text in enumerate(tokens) if not text):
        tokens[id], types[id] = f"[PAD{id}]", TokenType.UNUSED
        while tokens[id] in ids:
            tokens[id] += "_"
    return tokens, types


def _special_tokens(
    path: Path, tokenizer: Json, settings: Json, config: Json, tokens: list[str], notes: list[str]
) -> dict[str, int]:
    def configured(source: Json, role: str) -> list[int]:
        given = source.get(f"{role}_token_id")
        return [
            id for id in (given if isinstance(given, list) else [given]) if type(id) is int and 0 <= id < len(tokens)
        ]

    ids = {}
    for role in _SPECIAL_KEYS:
        content = _content(settings.get(f"{role}_token"))
        if found := [tokens.index(content)] if content and content in tokens else configured(config, role):
            ids[role] = found[0]
    if "eos" not in ids:
        raise ValueError(f"{path.parent} does not say which token ends a text: expected an eos_token or eos_token_id")
    before, after = _added_to_text(path, tokenizer)
    if len(before) > 1 or after not in ([], [ids["eos"]]) or not all(id in range(len(tokens)) for id in before):
        raise unproved(path, "a post_processor that adds other tokens", "at most one before a text, and eos after it")
    # Without one, llama.cpp would take token 11 for the start of a text.
    ids["bos"] = int(before[0]) if before else ids.get("bos", ids["eos"])
    ends = [*configured(_optional_json(path.with_name("generation_config.json")), "eos"), *configured(config, "eos")]
    other_ends = [id for id in dict.fromkeys(ends) if id != ids["eos"] and tokens[id] not in _KNOWN_ENDS]
    if lost := [tokens[id] for id in other_ends[len(_END_KEYS) :]]:
        notes.append(f"GGUF has no room for {lost!r:.200} among the tokens that end a reply: give them as stop words.")
    if settings.get("add_bos_token") and not before:
        notes.append(
            f"No token is put before a text, as in {path.name} and transformers 5. transformers 4 may put one there, "
            "since add_bos_token is true."
        )
    return {
        **{_SPECIAL_KEYS[role]: id for role, id in ids.items()},
        **dict(zip(_END_KEYS, other_ends)),
        Keys.Tokenizer.ADD_BOS: bool(before),
        Keys.Tokenizer.ADD_EOS: bool(after),
    }


def _added_to_text(path: Path, tokenizer: Json) -> tuple[list[int], list[int]]:
    """The tokens that go before a text, and those after it. transformers goes by tokenizer.json alone for these."""
    steps = [step for step in _members(tokenizer.get("post_processor"), "processors") if step["type"] != "ByteLevel"]
    if not steps:
        return [], []
    if len(steps) > 1 or steps[0]["type"] != "TemplateProcessing":
        raise unproved(path, f"the post_processor {steps[-1]['type']!r:.50}", "one TemplateProcessing, or none")
    sides: list[list[int]] = [[]]
    for item in steps[0]["single"]:
        if "Sequence" in item:
            sides.append([])
        else:
            sides[-1] += steps[0]["special_tokens"][item["SpecialToken"]["id"]]["ids"]
    if len(sides) != 2:
        raise unproved(path, "a post_processor that repeats or drops the text", "the text once")
    return sides[0], sides[1]


def _chat_templates(folder: Path, settings: Json) -> dict[str, str | list[str]]:
    """As in transformers, templates in files of their own overrule those in the settings."""
    paths = {path.stem: path for path in sorted((folder / "additional_chat_templates").glob("*.jinja"))}
    if (main := folder / "chat_template.jinja").exists():
        paths["default"] = main
    for path in paths.values():
        if not path.is_file() or path.stat().st_size > _MAX_TEMPLATE_BYTES:
            raise ValueError(f"{path} is not a regular file of at most {_MAX_TEMPLATE_BYTES >> 20} MB")
    given = {name: path.read_text("utf-8") for name, path in paths.items()} or settings.get("chat_template") or {}
    if isinstance(given, list):
        given = {each["name"]: each["template"] for each in given}
    templates = {"default": given} if isinstance(given, str) else given
    if not all(isinstance(template, str) for template in templates.values()):
        raise ValueError(f"{folder} has a chat_template that is not text: expected a Jinja template")
    named = {re.sub("[^A-Za-z0-9]", "_", name): text for name, text in templates.items() if name != "default"}
    values: dict[str, str | list[str]] = {Keys.Tokenizer.CHAT_TEMPLATES: list(named)} if named else {}
    values |= {Keys.Tokenizer.CHAT_TEMPLATE_N.format(name=name): text for name, text in named.items()}
    return values | ({Keys.Tokenizer.CHAT_TEMPLATE: templates["default"]} if "default" in templates else {})
