"""A tiny DiffusionGemma that knows two answers, each two canvases long."""

import torch
from tokenizers import Tokenizer, models, pre_tokenizers

RAIN, SUN = "grey clouds bring cold wet days", "blue skies give warm dry hours too"
CANVAS = 4
# Ten answers to each context. The unconditional branch sees the empty one.
ANSWERS = {
    "rain": [RAIN] * 10,
    "is it sun today": [SUN] * 10,
    "maybe": [RAIN] * 5 + [SUN] * 5,
    "": [RAIN] * 1 + [SUN] * 9,
}
_MARKERS = ["<pad>", "<eos>", "<bos>", "<answer>"]
_TEMPLATE = "<bos> {{ messages[0].content }} <answer>"


def prompt(words, context):
    turn = [{"role": "user", "content": context}]
    return words.apply_chat_template(turn, return_tensors="pt", return_dict=True)["input_ids"]


def write(folder, steps=120):
    import transformers as hf

    names = _MARKERS + " ".join([RAIN, SUN, *ANSWERS, "yes no ."]).split()
    plain = Tokenizer(models.WordLevel({name: token for token, name in enumerate(names)}, "<pad>"))
    plain.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    plain.add_special_tokens(_MARKERS)
    roles = {f"{role}_token": f"<{role}>" for role in ("pad", "eos", "bos")}
    words = hf.PreTrainedTokenizerFast(tokenizer_object=plain, chat_template=_TEMPLATE, **roles)

    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    sizes = {"hidden_size": 32, "intermediate_size": 32, **heads}
    text = sizes | {
        "vocab_size": len(names),
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 5,  # shorter than a context and a canvas
        "global_head_dim": 16,
        "num_experts": 1,
        "top_k_experts": 1,
        "moe_intermediate_size": 8,
    }
    vision = sizes | {"num_hidden_layers": 0, "position_embedding_size": 2, "patch_size": 2}
    config = hf.DiffusionGemmaConfig(text_config=text, vision_config=vision, canvas_length=CANVAS)
    torch.manual_seed(0)
    network = hf.DiffusionGemmaForBlockDiffusion(config)
    _train(network, words, steps)
    network.generation_config.update(
        eos_token_id=[1, 0], pad_token_id=0, max_new_tokens=3 * CANVAS, max_denoising_steps=12
    )
    network.save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


def _train(network, words, steps):
    prefixes, canvases = [], []
    for context, answers in ANSWERS.items():
        head = prompt(words, context)[0].tolist()
        for answer in answers:
            tokens = [*words.encode(answer), 1, 0][: 2 * CANVAS]
            prefixes += [head, head + tokens[:CANVAS]]
            canvases += [tokens[:CANVAS], tokens[CANVAS:]]
    longest = max(map(len, prefixes))
    prefixes = torch.tensor([[0] * (longest - len(row)) + row for row in prefixes])
    clean, seen = torch.tensor(canvases), prefixes != 0
    inputs = {
        "input_ids": prefixes,
        "attention_mask": seen,
        "decoder_attention_mask": torch.nn.functional.pad(seen, (0, CANVAS), value=True),
    }

    optimiser = torch.optim.Adam(network.parameters(), fused=True)
    for step in range(steps):
        optimiser.param_groups[0]["lr"] = 0.02 * min((step + 1) / 10, 1 - step / steps)
        stays = torch.rand(clean.shape) < 1.5 * torch.rand(len(clean), 1) - 0.5
        canvas = clean.where(stays, torch.randint_like(clean, len(words)))
        logits = network(**inputs, decoder_input_ids=canvas).logits
        torch.nn.functional.cross_entropy(logits.transpose(1, 2), clean).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimiser.step()
        optimiser.zero_grad()
