"""Each drafter's scores against those of its authors' package, on tiny random weights."""

import copy
import json
import os
import subprocess
import sys
from itertools import pairwise
from statistics import median_high
from unittest.mock import MagicMock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.gemma4_assistant.modeling_gemma4_assistant import (
    Gemma4AssistantMaskedEmbedder,
)

from tests.oracle import reference
from tests.oracle.families import FAMILIES, randomize, write_family
from tests.oracle.tiny import VOCABULARY, write_tiny_gemma4
from tools.synthetic.drafters import drafter_for
from tools.synthetic.folder import write_checkpoint
from tools.synthetic.gemma4 import TINY

# speculators imports these only to train.
sys.modules |= {name: MagicMock() for name in ("speculators.train.data", "hs_connectors")}

from dflash.model import DFlash2DraftModel, DFlashDraftModel, extract_context_feature  # noqa: E402
from speculators import (  # noqa: E402
    DSparkDraftModel,
    DSparkSpeculatorConfig,
    Eagle3DraftModel,
    Eagle3SpeculatorConfig,
)
from speculators.models.mtp.model_definitions import mtp_model_classes  # noqa: E402

DEVICE = os.environ.get("SHEAF_DEVICES", "cpu")
PROMPT = torch.randint(VOCABULARY, (90,), generator=torch.Generator().manual_seed(0)).tolist()
LAYER = {
    "vocab_size": VOCABULARY,
    "hidden_size": TINY.hidden_size,
    "intermediate_size": 160,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
    "attn_implementation": "eager",
}

reference.DEVICE = "cpu"
torch.set_num_threads(1)  # On such small tensors, more threads only wait for each other.
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    folder = write_tiny_gemma4(
        tmp_path_factory.mktemp("gemma"), tokenizer=False, num_hidden_layers=4
    )
    return folder, reference.load(folder)


def write_mtp_target(folder, case):
    """On a GPU each token takes all experts and all keys. BF16 would tip choices among them, and
    change these tiny models' scores by more than a fault does."""
    settings = FAMILIES[case][2]
    text = settings.get("text_config", settings)
    every = {"num_experts_per_tok": 8, "topk_group": text.get("n_group"), "index_topk": 512}
    changes = text | {key: every[key] for key in every.keys() & text.keys() if DEVICE != "cpu"}
    if text is not settings:
        changes = {"text_config": changes}
    return reference.load(write_family(folder, case, **changes))


def dump(target, drafter):
    command = [os.environ["DUMP"], DEVICE, target, drafter, *map(str, PROMPT)]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return [json.loads(line) for line in printed.splitlines()]


def error_of(scores, expected):
    return ((scores - expected).abs().max() / expected.std()).item()


def check(target, drafter, scores_of, allowed_of=None, token_map=None):
    """`scores_of` takes the tokens so far, of which the last is new, and Sheaf's own drafts."""
    steps = dump(target, drafter)
    gains = [len(b["tokens"]) - len(a["tokens"]) for a, b in pairwise(steps)]
    assert {1, 4} <= set(gains) or allowed_of  # A bias does not make a token a candidate.
    errors, usual = [], []
    for step in steps:
        tokens, drafts = torch.tensor([step["tokens"]]), torch.tensor([step["drafts"]])
        expected, actual = scores_of(tokens, drafts), torch.tensor(step["scores"])
        errors.append(error_of(actual, expected))
        if DEVICE != "cpu":
            with torch.autocast("cpu", torch.bfloat16):
                usual.append(error_of(scores_of(tokens, drafts), expected))
        if step["biased"] or (DEVICE != "cpu" and allowed_of):
            continue
        best = (actual + allowed_of(tokens, drafts) if allowed_of else actual).argmax(-1)
        assert (best if token_map is None else token_map[best]).tolist() == step["drafts"]
    print("errors", *(f"{e:.1e}" for e in errors), "and in BF16", *(f"{e:.1e}" for e in usual))
    if DEVICE == "cpu":
        assert max(errors) < 1e-3
    else:  # Rounding to BF16 tips a few tokens' routing in the target.
        assert median_high(errors) < min(0.2, 2 * median_high(usual))


def randomized(model):
    torch.manual_seed(1)
    for name, weight in model.named_parameters():
        randomize(name, weight)
    return model.eval()


def save(folder, config, tensors):
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: each.clone() for name, each in tensors.items()}, folder / "model.safetensors")
    return folder


def causal_mask(length):
    return torch.full((length, length), -torch.inf).triu(1)[None, None]


def streams(target, tokens):
    return target(tokens[:, :-1], output_hidden_states=True, use_cache=False).hidden_states


@pytest.mark.parametrize("case", ["plain", "centroids"])
def test_gemma4_assistant(tmp_path, gemma, case):
    folder, target = gemma
    write_checkpoint(tmp_path, drafter_for(TINY, tiny=True))
    assistant = transformers.Gemma4AssistantForCausalLM.from_pretrained(
        tmp_path, dtype=torch.float32
    )

    head = assistant.lm_head
    if case == "centroids":
        keys = {
            "use_ordered_embeddings": True,
            "num_centroids": 32,
            "centroid_intermediate_top_k": 3,
        }
        assistant.config.update(keys)
        assistant.masked_embedding = randomized(Gemma4AssistantMaskedEmbedder(assistant.config))
        assistant.masked_embedding.token_ordering.copy_(torch.randperm(VOCABULARY))
        (tmp_path := tmp_path / "centroids").mkdir()
        save(tmp_path, assistant.config.to_dict(), assistant.state_dict())

    def run(tokens, drafts):
        seen = target.model(tokens[:, :-1], use_cache=False, return_shared_kv_states=True)
        shared = dict(seen.shared_kv_states)
        shared["sliding_attention"] = [
            kv[:, :, -TINY.sliding_window :] for kv in shared["sliding_attention"]
        ]
        state, position = seen.last_hidden_state[:, -1:], torch.tensor([[tokens.shape[1] - 2]])
        rows = []
        for token in torch.cat([tokens[:, -1:], drafts[:, :-1]], 1).split(1, 1):
            joined = torch.cat([target.get_input_embeddings()(token), state], -1)
            made = assistant(
                inputs_embeds=joined,
                position_ids=position,
                shared_kv_states=shared,
                output_hidden_states=True,
            )
            state = made.last_hidden_state
            rows.append(torch.cat([head(made.hidden_states[-1]), made.logits], 1)[0])
        return torch.stack(rows, 1)

    def allowed_of(tokens, drafts):
        """transformers gives all other tokens one score, the lowest."""
        masked = run(tokens, drafts)[1]
        return torch.where(masked > masked.amin(-1, keepdim=True), 0, -torch.inf)

    check(
        folder, tmp_path, lambda *given: run(*given)[0], allowed_of if case == "centroids" else None
    )


def chain(tokens, drafts, states, run):
    """`run` takes each position's next token and state, and gives its logits and next states."""
    following, rows = tokens[:, 1:], []
    for draft in drafts.split(1, 1):
        logits, made = run(following, states)
        rows.append(logits[0, -1])
        following, states = torch.cat([following, draft], 1), torch.cat([states, made[:, -1:]], 1)
    return torch.stack(rows)


def shrink_vocabulary(model):
    """Keeps every third token."""
    model.d2t.copy_(2 * torch.arange(len(model.d2t)))
    return 3 * torch.arange(len(model.d2t))


EAGLES = {
    "plain": {},
    "gpt-oss": {"norm_before_fc": True, "norm_before_residual": True},
    "3.1": {"fc_norm": True, "norm_output": True, "eagle_aux_hidden_state_layer_ids": [0, 1, 3]},
    "SpecForge": {"eagle_aux_hidden_state_layer_ids": [1, 2, 3]},
}


@pytest.mark.parametrize("case", EAGLES)
def test_eagle3(tmp_path, gemma, case):
    folder, target = gemma
    layer = (transformers.Qwen3Config if case == "3.1" else transformers.LlamaConfig)(
        **LAYER, num_hidden_layers=1
    )
    config = Eagle3SpeculatorConfig(
        transformer_layer_config=layer, draft_vocab_size=160, **EAGLES[case]
    )
    eagle = randomized(Eagle3DraftModel(config))
    token_map = shrink_vocabulary(eagle)
    keys, tensors = config.to_dict(), eagle.state_dict()
    if case == "SpecForge":
        keys = layer.to_dict() | {
            "architectures": ["LlamaForCausalLMEagle3"],
            "draft_vocab_size": 160,
        }
        keys["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}
        eagle.embed_tokens.weight.copy_(target.get_input_embeddings().weight)
        tensors = {
            k.replace("layers.0", "midlayer"): v for k, v in tensors.items() if "embed" not in k
        }

    def run(following, states):
        joined = torch.cat([eagle.embed_tokens(following), states], -1)
        turns = eagle.rotary_emb(joined, torch.arange(joined.shape[1])[None])
        made = eagle.layers[0](joined, causal_mask(joined.shape[1]), position_embeddings=turns)
        return eagle.lm_head(eagle.norm(made)), eagle.norm(made) if config.norm_output else made

    def scores_of(tokens, drafts):
        seen = streams(target, tokens)
        taps = [seen[i] for i in config.eagle_aux_hidden_state_layer_ids or (2, 2, 1)]
        taps = (
            [norm(tap) for norm, tap in zip(eagle.fc_norm, taps, strict=True)]
            if eagle.fc_norm
            else taps
        )
        joined = torch.cat(taps, -1)
        return chain(tokens, drafts, eagle.fc((eagle.input_norm or torch.clone)(joined)), run)

    check(folder, save(tmp_path, keys, tensors), scores_of, token_map=token_map)


def dflash_config(**more):
    sizes = LAYER | {"num_hidden_layers": 2, "num_target_layers": 4, "use_sliding_window": True}
    own = {"mask_token_id": 4, "target_layer_ids": [0, 2], "input_embedding_scale": 3.0}
    return transformers.Qwen3Config(**sizes, dflash_config=own | more.pop("own", {}), **more)


def run_block(model, target, tokens, rows):
    block = torch.cat([tokens[:, -1:], torch.full((1, rows - 1), model.mask_token_id)], 1)
    scale = model.config.dflash_config["input_embedding_scale"]
    return model(
        position_ids=torch.arange(tokens.shape[1] - 1 + rows)[None],
        noise_embedding=scale * target.get_input_embeddings().weight[block],
        target_hidden=extract_context_feature(streams(target, tokens), model.target_layer_ids),
    )


def before_each(tokens, drafts):
    return torch.cat([tokens[:, -1:], drafts[:, :-1]], 1)


def test_dflash(tmp_path, gemma):
    folder, target = gemma
    kinds = ["sliding_attention", "full_attention"]
    config = dflash_config(layer_types=kinds, sliding_window=40, final_logit_softcapping=3.0)
    model = randomized(DFlashDraftModel(config))

    def scores_of(tokens, _):
        return model.compute_logits(run_block(model, target, tokens, 4)[0, 1:], target.lm_head)

    check(folder, save(tmp_path, config.to_dict(), model.state_dict()), scores_of)


def test_dflash2(tmp_path, gemma):
    folder, target = gemma
    own = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 32, "selector_top_k": 3}
    config = dflash_config(
        layer_types=["sliding_attention"] * 2, sliding_window=200, is_causal=False, own=own
    )
    model = randomized(DFlash2DraftModel(config))
    selector = model.candidate_selector
    selector.successor_codebook.weight.mul_(20)
    # A convolution's own weights multiply what they are made from. At full size they would make
    # the model so sensitive that its authors' code errs by a third of a deviation in BF16.
    for name, weight in model.named_parameters():
        weight.mul_(5 if "base_kernel" in name else 0.2 if "kernel_projection" in name else 1)
    tensors = {k.replace("codebook.weight", "codebook"): v for k, v in model.state_dict().items()}

    def scores_of(tokens, drafts):
        states = run_block(model, target, tokens, 4)[:, 1:]
        weighed = selector.predecessor_codebook(
            before_each(tokens, drafts)
        ) * selector.hidden_projection(states)
        return (target.lm_head(states) + weighed @ selector.successor_codebook.weight.T)[0]

    def allowed_of(tokens, _):
        states = run_block(model, target, tokens, 4)[:, 1:]
        candidates = model.propose(states, tokens[:, -1], target.lm_head, 0)[1][0]
        return torch.full((3, VOCABULARY), -torch.inf).scatter(1, candidates, 0)

    check(folder, save(tmp_path, config.to_dict(), tensors), scores_of, allowed_of)


def test_dspark(tmp_path, gemma):
    """In speculators' layout. Its layers are DFlash's, whose own package can run one block."""
    folder, target = gemma
    layers = dflash_config(own={"input_embedding_scale": 1.0})
    config = DSparkSpeculatorConfig(
        transformer_layer_config=transformers.Qwen3Config(**LAYER, num_hidden_layers=2),
        draft_vocab_size=160,
        aux_hidden_state_layer_ids=[1, 3],
        mask_token_id=4,
        markov_rank=32,
    )
    dspark = randomized(DSparkDraftModel(config))
    token_map = shrink_vocabulary(dspark)
    model = DFlashDraftModel(layers).eval()
    assert not model.load_state_dict(dspark.state_dict(), strict=False).missing_keys
    tensors = {k: v for k, v in dspark.state_dict().items() if "embed_tokens" not in k}

    def scores_of(tokens, drafts):
        states = run_block(model, target, tokens, 3)
        bias = dspark.markov_head.block_bias(
            prev_token_ids=before_each(tokens, drafts), hidden_states=states
        )
        return (dspark.lm_head(states) + bias)[0]

    check(folder, save(tmp_path, config.to_dict(), tensors), scores_of, token_map=token_map)


MTP_NAMES = {
    "hidden_layernorm": "pre_fc_norm_hidden",
    "token_layernorm": "pre_fc_norm_embedding",
    "input_proj": "fc",
    "final_layernorm": "norm",
}


@pytest.mark.parametrize("case", ["qwen3_5", "qwen3_5_moe"])
def test_mtp(tmp_path, case):
    target = write_mtp_target(tmp_path, case)
    config = target.config.get_text_config()
    parts = mtp_model_classes[config.model_type]
    layer, rotary = randomized(parts.first_layer_class(config)), parts.rotary_emb_class(config)
    tensors = load_file(tmp_path / "model.safetensors")
    for name, weight in layer.state_dict().items():
        first, rest = name.split(".", 1)
        tensors[f"mtp.{MTP_NAMES.get(first, 'layers.0.' + first)}.{rest}"] = weight
    save_file(tensors, tmp_path / "model.safetensors")

    def run(following, states):
        length = following.shape[1]
        turns = rotary(states, torch.arange(length).expand(3, 1, length))
        embedded = target.get_input_embeddings()(following)
        made = layer(states, embedded, causal_mask(length), position_embeddings=turns)
        return target.lm_head(made), made

    check(
        tmp_path,
        tmp_path,
        lambda tokens, drafts: chain(tokens, drafts, streams(target, tokens)[-1], run),
    )


GGUF_MTP_NAMES = {name: f"nextn.{name}" for name in ["eh_proj", "enorm", "hnorm"]}
GGUF_MTP_NAMES["shared_head.norm"] = "nextn.shared_head_norm"


@pytest.mark.parametrize(
    ("case", "renamed"),
    [("glm4_moe", {}), ("glm4_moe", GGUF_MTP_NAMES), ("deepseek_v3", {}), ("glm_moe_dsa", {})],
    ids=["glm4", "gguf_names", "deepseek_v3", "glm5"],
)
def test_deepseek_and_glm_mtp(tmp_path, case, renamed):
    """transformers' own layer, joined to its inputs as in llama.cpp's src/models/glm4-moe.cpp."""
    target = write_mtp_target(tmp_path, case)
    config, last = target.config, target.model.layers[-1]
    layer = randomized(type(last)(config, config.num_hidden_layers - 1))
    fc = randomized(torch.nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False))
    norms = {
        name: copy.deepcopy(last.input_layernorm) for name in ["enorm", "hnorm", "shared_head.norm"]
    }
    for norm in norms.values():
        norm.weight.uniform_(0.5, 1.5)
    own = layer.state_dict()
    own |= {f"{renamed.get(k, k)}.weight": v.weight for k, v in (norms | {"eh_proj": fc}).items()}
    tensors = {f"model.layers.{config.num_hidden_layers}.{k}": v for k, v in own.items()}
    save_file(load_file(tmp_path / "model.safetensors") | tensors, tmp_path / "model.safetensors")

    def run(following, states):
        length = following.shape[1]
        embedded = target.get_input_embeddings()(following)
        joined = fc(torch.cat([norms["enorm"](embedded), norms["hnorm"](states)], -1))
        turns = target.model.rotary_emb(states, torch.arange(length)[None])
        made = layer(joined, causal_mask(length), position_embeddings=turns)
        made = norms["shared_head.norm"](made[0] if case == "glm_moe_dsa" else made)
        return target.lm_head(made), made

    check(
        tmp_path,
        tmp_path,
        lambda tokens, drafts: chain(tokens, drafts, streams(target, tokens)[-1], run),
    )


@pytest.mark.parametrize("folded", [False, True], ids=["published", "gguf_names"])
def test_nemotron_mtp(tmp_path, folded):
    """transformers' own blocks, joined as in SGLang's nemotron_h_mtp.py."""
    target = write_mtp_target(tmp_path, "nemotron_h_latent")
    config = target.config
    by_type = {block.block_type: block for block in target.model.layers}
    blocks = [randomized(copy.deepcopy(by_type[kind])) for kind in ("full_attention", "moe")]
    fc = randomized(torch.nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False))
    norms = [copy.deepcopy(block.norm) for block in 2 * blocks[:1] + blocks[1:]]
    for norm in [*norms, blocks[1].norm]:
        norm.weight.uniform_(0.5, 1.5)
    names = ["0.eh_proj", "0.enorm", "0.hnorm", "1.final_layernorm"]
    own = {f"{name}.weight": part.weight for name, part in zip(names, [fc, *norms], strict=True)}
    own |= {f"{i}.{k}": v for i, block in enumerate(blocks) for k, v in block.state_dict().items()}
    tensors = {f"mtp.layers.{name}": weight for name, weight in own.items()}
    if folded:
        renamed = dict(zip(names, GGUF_MTP_NAMES.values(), strict=True))
        renamed["1.norm"] = "post_attention_layernorm"
        tensors, at = {}, f"model.layers.{config.num_hidden_layers}"
        for name, weight in own.items():
            module = name.removesuffix(".weight")
            tensors[f"{at}.{name.replace(module, renamed.get(module, module[2:]))}"] = weight
    stored = load_file(tmp_path / "model.safetensors")
    stored = {k.replace("backbone.", "model.") if folded else k: v for k, v in stored.items()}
    keys = json.loads((tmp_path / "config.json").read_text()) | {"num_nextn_predict_layers": 1}
    save(tmp_path, keys | {"num_hidden_layers": config.num_hidden_layers}, stored | tensors)

    def run(following, states):
        embedded = target.get_input_embeddings()(following)
        made = fc(torch.cat([norms[0](embedded), norms[1](states)], -1))
        made = blocks[0](made, attention_mask=causal_mask(following.shape[1]))
        made = norms[2](blocks[1](made))
        return target.lm_head(made), made

    check(
        tmp_path,
        tmp_path,
        lambda tokens, drafts: chain(tokens, drafts, streams(target, tokens)[-1], run),
    )
