"""Makes a stored artifact with whichever tvmstack is imported: `python make.py language|ranks|tensor FOLDER`.

FOLDER.json gets what Transformers or torch gives. Run this once for a new format version, and never again.
"""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import tokenizers
import torch
import transformers

import tvm_stack

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
MESSAGES = [{"role": "user", "content": "Does it still load?"}]
TOKENS = 12


def llama(seed):
    """Its matrices lie on the 4-bit grid, so that rounding them changes no token."""
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(
        vocab_size=256, num_hidden_layers=2, max_position_embeddings=256, eos_token_id=0, **sizes
    )
    model = transformers.LlamaForCausalLM(config).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if weight.dim() == 1:
            weight += torch.randn_like(weight) * 0.2
            continue
        levels = torch.randint(-7, 8, weight.shape)
        levels[:, ::32] = -8
        weight.copy_(levels / (32 if "layers" in name else 8))
    return model


def language(folder, **options):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE)
    prompt = tokenizer.apply_chat_template(MESSAGES, return_dict=False)
    for seed in range(1000):  # until the answer is varied, and no token is nearly a tie
        model, tokens = llama(seed), list(prompt)
        while len(tokens) < len(prompt) + TOKENS:
            best = model(torch.tensor([tokens])).logits[0, -1].log_softmax(0).topk(2)
            if best.values[0] - best.values[1] < 0.4:
                break
            tokens.append(int(best.indices[0]))
        else:
            if len(set(answer := tokens[len(prompt) :])) >= 8 and 0 not in answer:
                break
    else:
        sys.exit("No seed gives a clear answer.")
    logprobs = model(torch.tensor([tokens])).logits[0, len(prompt) - 1 : -1].log_softmax(1).max(1).values
    with tempfile.TemporaryDirectory() as temporary:
        model.save_pretrained(source := Path(temporary, "tiny-llama"))
        tokenizer.save_pretrained(source)
        tvm_stack.build(source, "cpu-portable", "q4", output=folder, **options)
        manifest = folder / "manifest.json"  # which names the source by its whole path
        manifest.write_text(manifest.read_text().replace(f"{temporary}/", ""))
    return {"messages": MESSAGES, "prompt": prompt, "answer": answer, "logprobs": logprobs.tolist()}


def tensor(folder):
    torch.manual_seed(0)
    layers = torch.nn.Embedding(20, 24), torch.nn.LayerNorm(24), torch.nn.Linear(24, 3), torch.nn.Tanh()
    model = torch.nn.Sequential(*layers).eval().requires_grad_(False)
    tvm_stack.build(model, "cpu-portable", output=folder, example_inputs=torch.randint(20, (3, 5)))
    ids = torch.randint(20, (2, 4))
    return {"input": ids.tolist(), "output": model(ids).tolist()}


if __name__ == "__main__":
    expected = {"language": language, "ranks": partial(language, tensor_parallel=2), "tensor": tensor}[
        sys.argv[1]
    ](Path(sys.argv[2]))
    Path(f"{sys.argv[2]}.json").write_text(json.dumps(expected) + "\n")
