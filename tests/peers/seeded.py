"""Tiny networks in each family's published layout, with weights from numpy's frozen generator.

`recorded.json` holds what each family's own sampler wrote on them, so nothing here may change.
"""

import json
import zlib

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = [f"w{number}" for number in range(76)]  # more than Dream's top-k
SPECIALS = ["<|endoftext|>", "<|beginoftext|>", "<|im_start|>", "<|im_end|>", "<|mask|>"]
TOKENS = WORDS + SPECIALS
END, START, MASK = (TOKENS.index(f"<|{name}|>") for name in ("endoftext", "beginoftext", "mask"))
CHAT_TEMPLATE = (
    "<|im_start|>w1 {{ messages[0].content }}<|im_end|>"
    "{% if add_generation_prompt %}<|im_start|>w2{% endif %}"
)
BLOCK_CAUSAL = ["bd3lm", "sdar", "llada2", "fast-dllm"]
WIDTH, INNER, LAYERS, HEADS, KEY_WIDTH = 32, 48, 2, 2, 16
SIZES = {
    "vocab_size": len(TOKENS),
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "max_position_embeddings": 128,
    "eos_token_id": END,
    "pad_token_id": END,
    "bos_token_id": START,
}
# Like MDLM's class, it has no attention mask, a time input, and no call of `post_init()`.
# No checkpoint stores its `rates`.
MDLM_CODE = """
import torch
from transformers import PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import MaskedLMOutput


class Config(PretrainedConfig):
    model_type = "mdlm"


class Network(PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.backbone = torch.nn.Module()
        self.backbone.vocab_embed = torch.nn.Embedding(config.vocab_size, 32)
        self.backbone.output_layer = torch.nn.Module()
        self.backbone.output_layer.linear = torch.nn.Linear(32, config.vocab_size)
        self.register_buffer("rates", torch.ones(32), persistent=False)

    def forward(self, input_ids, timesteps, return_dict=False):
        x = self.backbone.vocab_embed(input_ids)
        mixed = (self.rates * x.cumsum(1) + x.sum(1, True)).sin()
        return MaskedLMOutput(logits=self.backbone.output_layer.linear(mixed))
"""


def write_network(name, folder):
    """`name` is a family, with `-Base` after it for a network that does not chat."""
    family = name.removesuffix("-Base")
    config, shapes = _LAYOUTS[family]()
    weights = {key: _seeded(key, shape) for key, shape in shapes.items()}
    _silence_special_tokens(weights)
    if family in BLOCK_CAUSAL:  # sure enough of some tokens to pass a threshold
        weights["model.norm.weight"] *= 4

    folder.mkdir(parents=True)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    _write_tokenizer(folder, chats=family != "mdlm")
    if family == "mdlm":
        (folder / "seeded_mdlm.py").write_text(MDLM_CODE)
    return folder


def _seeded(name, shape):
    noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    is_gain = len(shape) == 1 and name.endswith("weight")
    return (1 + 0.1 * noise if is_gain else 0.3 * noise).astype(np.float32)


def _silence_special_tokens(weights):
    """The peers may draw them, and guidekit bans them. These networks give them no chance.

    A decoder has no output bias, so its first feature is kept constant and serves as one.
    """
    for name, weight in weights.items():
        if name.endswith(("decoder.bias", "linear.bias")):
            weight[len(WORDS) :] = -50
        elif name.endswith(("embed_tokens.weight", "wte.weight", "word_embeddings.weight")):
            weight[:, 0] = 0.3
        elif name.endswith(("lm_head.weight", "transformer.ff_out.weight")):
            weight[len(WORDS) :, 0] = -2000
        elif name.endswith(
            ("o_proj.weight", "down_proj.weight", "_out.weight", "attention.dense.weight")
        ):
            weight[0] = 0


def _write_tokenizer(folder, chats):
    vocabulary = {token: number for number, token in enumerate(TOKENS)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token=WORDS[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.save(str(folder / "tokenizer.json"))
    roles = {"eos_token": END, "pad_token": END, "bos_token": START, "mask_token": MASK}
    settings = {role: TOKENS[token] for role, token in roles.items()}
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast"}
    settings |= {"chat_template": CHAT_TEMPLATE} if chats else {}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _in_each_layer(prefix, shapes):
    return {f"{prefix}.{n}.{name}": shape for n in range(LAYERS) for name, shape in shapes.items()}


def _qwen_shapes(more):
    layer = {
        "input_layernorm.weight": (WIDTH,),
        "self_attn.q_proj.weight": (WIDTH, WIDTH),
        "self_attn.k_proj.weight": (KEY_WIDTH, WIDTH),
        "self_attn.v_proj.weight": (KEY_WIDTH, WIDTH),
        "self_attn.o_proj.weight": (WIDTH, WIDTH),
        "post_attention_layernorm.weight": (WIDTH,),
        "mlp.gate_proj.weight": (INNER, WIDTH),
        "mlp.up_proj.weight": (INNER, WIDTH),
        "mlp.down_proj.weight": (WIDTH, INNER),
    }
    table = (len(TOKENS), WIDTH)
    ends = {"model.embed_tokens.weight": table, "model.norm.weight": (WIDTH,)}
    return ends | {"lm_head.weight": table} | _in_each_layer("model.layers", layer | more)


def _qwen():
    config = {"model_type": "a2d-qwen3", "num_key_value_heads": 1, "head_dim": KEY_WIDTH}
    norms = {f"self_attn.{x}_norm.weight": (KEY_WIDTH,) for x in "qk"}
    return SIZES | config | {"rope_theta": 1e6}, _qwen_shapes(norms)


def _dream():
    config = {"model_type": "Dream", "num_key_value_heads": 1, "mask_token_id": MASK}
    widths = {"q": WIDTH, "k": KEY_WIDTH, "v": KEY_WIDTH}
    biases = {f"self_attn.{x}_proj.bias": (width,) for x, width in widths.items()}
    return SIZES | config | {"rope_theta": 1e6}, _qwen_shapes(biases)


def _llada():
    config = {"model_type": "llada", "block_type": "llama", "activation_type": "silu"}
    config |= {"layer_norm_type": "rms", "rope": True, "rope_theta": 5e5, "weight_tying": False}
    config |= {"d_model": WIDTH, "mlp_hidden_size": INNER, "n_layers": LAYERS, "n_heads": HEADS}
    config |= {"vocab_size": len(TOKENS), "embedding_size": len(TOKENS), "max_sequence_length": 128}
    config |= {"mask_token_id": MASK, "eos_token_id": END, "pad_token_id": END}
    block = {
        f"{name}.weight": (WIDTH, WIDTH) for name in ("q_proj", "k_proj", "v_proj", "attn_out")
    }
    block |= {"attn_norm.weight": (WIDTH,), "ff_norm.weight": (WIDTH,)}
    block |= {"ff_proj.weight": (INNER, WIDTH), "up_proj.weight": (INNER, WIDTH)}
    block |= {"ff_out.weight": (WIDTH, INNER)}
    table = (len(TOKENS), WIDTH)
    shapes = {"wte.weight": table, "ln_f.weight": (WIDTH,), "ff_out.weight": table}
    shapes |= _in_each_layer("blocks", block)
    return config, {f"model.transformer.{name}": shape for name, shape in shapes.items()}


def _sdar():
    config, shapes = _qwen()
    own = {"model_type": "sdar", "mask_token_id": MASK, "attn_implementation": "flex_attention"}
    return config | own, shapes


def _fast_dllm():
    config, shapes = _dream()
    return config | {"model_type": "Fast_dLLM_Qwen", "bd_size": 32}, shapes


def _llada2():
    """Its first layer is dense, and its second has experts."""
    config = {"model_type": "llada2_moe", "num_key_value_heads": 1, "head_dim": KEY_WIDTH}
    config |= {"use_bias": False, "rope_theta": 6e5, "first_k_dense_replace": 1}
    config |= {"num_experts": 8, "num_shared_experts": 1, "moe_intermediate_size": 8}
    config |= {"num_experts_per_tok": 3, "n_group": 4, "topk_group": 2, "sliding_window": 4}
    layer = {
        "input_layernorm.weight": (WIDTH,),
        "attention.query_key_value.weight": (WIDTH + 2 * KEY_WIDTH, WIDTH),
        "attention.query_layernorm.weight": (KEY_WIDTH,),
        "attention.key_layernorm.weight": (KEY_WIDTH,),
        "attention.dense.weight": (WIDTH, WIDTH),
        "post_attention_layernorm.weight": (WIDTH,),
    }
    table = (len(TOKENS), WIDTH)
    shapes = {"model.word_embeddings.weight": table, "model.norm.weight": (WIDTH,)}
    shapes |= {"lm_head.weight": table} | _in_each_layer("model.layers", layer)
    shapes |= {"model.layers.1.mlp.gate.weight": (8, WIDTH)}
    shapes |= {"model.layers.1.mlp.gate.expert_bias": (8,)}
    widths = {"0.mlp": INNER, "1.mlp.shared_experts": 8}
    for name, width in (widths | {f"1.mlp.experts.{n}": 8 for n in range(8)}).items():
        shapes |= {f"model.layers.{name}.{x}_proj.weight": (width, WIDTH) for x in ("gate", "up")}
        shapes |= {f"model.layers.{name}.down_proj.weight": (WIDTH, width)}
    return SIZES | config, shapes


def _bert():
    config = {"model_type": "modernbert", "architectures": ["ModernBertForMaskedLM"]}
    config |= {"cls_token_id": START, "sep_token_id": END, "local_attention": 8}
    layer = {
        "attn_norm.weight": (WIDTH,),
        "attn.Wqkv.weight": (3 * WIDTH, WIDTH),
        "attn.Wo.weight": (WIDTH, WIDTH),
        "mlp_norm.weight": (WIDTH,),
        "mlp.Wi.weight": (2 * INNER, WIDTH),
        "mlp.Wo.weight": (WIDTH, INNER),
    }
    shapes = _in_each_layer("model.layers", layer)
    del shapes["model.layers.0.attn_norm.weight"]
    norms = ("model.embeddings.norm", "model.final_norm", "head.norm")
    shapes |= {f"{name}.weight": (WIDTH,) for name in norms}
    shapes |= {"model.embeddings.tok_embeddings.weight": (len(TOKENS), WIDTH)}
    shapes |= {"head.dense.weight": (WIDTH, WIDTH), "decoder.bias": (len(TOKENS),)}
    return SIZES | config, shapes


def _mdlm():
    classes = {"AutoConfig": "seeded_mdlm.Config", "AutoModelForMaskedLM": "seeded_mdlm.Network"}
    shapes = {
        "backbone.vocab_embed.weight": (len(TOKENS), WIDTH),
        "backbone.output_layer.linear.weight": (len(TOKENS), WIDTH),
        "backbone.output_layer.linear.bias": (len(TOKENS),),
    }
    return {"model_type": "mdlm", "auto_map": classes, "vocab_size": len(TOKENS)}, shapes


_LAYOUTS = {"bert": _bert, "qwen": _qwen, "dream": _dream, "llada": _llada, "mdlm": _mdlm}
_LAYOUTS |= {"bd3lm": _qwen, "sdar": _sdar, "llada2": _llada2, "fast-dllm": _fast_dllm}
