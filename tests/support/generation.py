"""Small language models of random weights, and what transformers makes of them."""

import tokenizers
import torch
import transformers

SHAPE = {
    "vocab_size": 258,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 96,
}
SHAPE |= {"max_position_embeddings": 700, "eos_token_id": 257, "bos_token_id": 256, "initializer_range": 0.2}
MODELS = {
    "Llama": (torch.bfloat16, {"num_key_value_heads": 2}),
    "GPT2": (torch.float32, {}),
    "Mistral": (torch.float16, {"num_key_value_heads": 1, "sliding_window": 7}),
    "Mixtral": (torch.bfloat16, {"num_key_value_heads": 2, "num_local_experts": 4}),
    "Phi3": (torch.float32, {"num_key_value_heads": 2, "pad_token_id": 0}),
    "GPTNeo": (torch.bfloat16, {"attention_types": [[["global", "local"], 1]], "window_size": 260}),
    "XGLM": (torch.float32, {"ffn_dim": 96}),
    "Falcon": (torch.float32, {"alibi": True}),
}
TEMPLATE = "{% for m in messages %}\n{{ bos_token }}{{ m.role }}: {{ m.content }}\n{% endfor %}\n"
TEMPLATE += "{{ 'bot:' * add_generation_prompt }}"


def save_model(name, folder, seed=0, **changes):
    dtype, settings = MODELS[name]
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(
        getattr(transformers, f"{name}Config")(**SHAPE | settings | changes)
    )
    model.to(dtype).save_pretrained(folder)
    level = tokenizers.pre_tokenizers.ByteLevel
    bytewise = tokenizers.Tokenizer(tokenizers.models.BPE({c: n for n, c in enumerate(sorted(level.alphabet()))}, []))
    bytewise.pre_tokenizer = level(add_prefix_space=False)
    bytewise.decoder = tokenizers.decoders.ByteLevel()
    special = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    transformers.PreTrainedTokenizerFast(tokenizer_object=bytewise, **special).save_pretrained(folder)
    return folder


def by_transformers(model, prompt, count, chat=False, **settings):
    net = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    messages = [{"role": "user", "content": prompt}]
    ids = (
        tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        if chat
        else tokenizer(prompt, return_tensors="pt")
    )["input_ids"]
    new = net.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=count,
        do_sample=False,
        pad_token_id=0,
        tokenizer=tokenizer,
        **settings,
    )[0, ids.shape[1] :]
    return tokenizer.decode(new, skip_special_tokens=True, clean_up_tokenization_spaces=False)
