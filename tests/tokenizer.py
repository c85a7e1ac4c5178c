"""A tokenizer of one token a character, with a chat template that knows tools. It needs no network."""

import string

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from lorafit.data.chat.prompting import new_prompting
from lorafit.data.chat.renderer import Renderer
from lorafit.data.chat.template import ChatTemplate
from lorafit.models.prompting import Prompting

SPECIAL = ["<unk>", "<s>", "</s>", "<turn>"]  # BOS is 1 and EOS is 2, as in the tiny models
CHARACTERS = string.ascii_letters + string.digits + string.punctuation + " \n\t"
TEMPLATE = r"""
{{- bos_token }}
{%- if tools %}{{ '<turn>tools\n' + tools | tojson + eos_token + '\n' }}{% endif %}
{%- for message in messages %}
    {{- '<turn>' + message.role + '\n' + message.content }}
    {%- for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}
    {{- eos_token + '\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<turn>assistant\n' }}{% endif %}
""".strip()


def tiny_tokenizer(template=TEMPLATE, special=()):
    """It has the tiny models' 101 tokens, and any more that `special` names. It adds BOS, and pads with EOS."""
    vocabulary = {token: index for index, token in enumerate([*SPECIAL, *CHARACTERS])}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens([*SPECIAL, *special])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        chat_template=template,
    )


def renderer_for(config, tokenizer=None):
    """As a new run would have, but with a tokenizer that need not be in the model's folder."""
    return Renderer(config.model, tokenizer, new_prompting(config, tokenizer))


def template_of(tokenizer):
    return ChatTemplate(tokenizer, Prompting(chat_template=tokenizer.chat_template, stop_ids=[tokenizer.eos_token_id]))


def save_tiny_tokenizer(folder, template=TEMPLATE, special=()):
    tiny_tokenizer(template, special).save_pretrained(folder)
    return folder


def byte_tokenizer(template, eos, special, added=()):
    """One token a byte, so any text survives. `added` are tokens too, but not special ones."""
    vocabulary = {byte: index for index, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<bos>", eos, *special])
    backend.add_tokens([token for token in added if token not in special])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<bos>", eos_token=eos, chat_template=template)
