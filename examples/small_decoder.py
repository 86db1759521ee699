"""A decoder with a key-value cache, as two methods over one set of weights: prefill reads a prompt, decode one token.

It learns in a few seconds to continue arithmetic sequences modulo 32, such as 3 8 13 18 -> 23 28 1 6.
small_decoder.c does the same in firmware.
"""

import torch
from torch import nn
from torch.nn import functional

import tosac

VOCABULARY, WIDTH, HEADS, PROMPT, LENGTH = 32, 64, 4, 4, 12


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.ReLU(), nn.Linear(4 * WIDTH, WIDTH)
        )
        self.register_buffer("keys", torch.zeros(1, HEADS, LENGTH, WIDTH // HEADS))
        self.register_buffer("values", torch.zeros(1, HEADS, LENGTH, WIDTH // HEADS))

    def forward(self, x, positions):
        queries, keys, values = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        if not self.training:
            keys, values = self.keys.index_copy_(2, positions, keys), self.values.index_copy_(2, positions, values)
        visible = torch.arange(LENGTH) <= positions[:, None]
        x = x + self.out(
            functional.scaled_dot_product_attention(queries, keys, values, visible).transpose(1, 2).flatten(2)
        )
        return x + self.mlp(x)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks, self.head = nn.ModuleList([Block(), Block()]), nn.Linear(WIDTH, VOCABULARY)
        self.register_buffer("position", torch.zeros(1, dtype=torch.long))

    def forward(self, tokens, positions):
        x = self.tokens(tokens) + self.places(positions)
        for block in self.blocks:
            x = block(x, positions)
        return self.head(x)

    def prefill(self, prompt):
        self.position.fill_(PROMPT)
        return self(prompt, torch.arange(PROMPT))[:, -1]

    def decode(self, token):
        logits = self(token, self.position.clone())
        self.position += 1
        return logits[:, -1]


def sequences(count):
    starts, steps = torch.randint(VOCABULARY, (count, 1)), torch.randint(1, 6, (count, 1))
    return (starts + steps * torch.arange(LENGTH + 1)) % VOCABULARY


def trained():
    model = Decoder()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for _ in range(250):
        batch = sequences(32)
        logits = model(batch[:, :-1], torch.arange(LENGTH))
        optimizer.zero_grad()
        functional.cross_entropy(logits[:, 1:].flatten(0, 1), batch[:, 2:].flatten()).backward()
        optimizer.step()
    return model.eval()


def methods():
    """For the command line too: tosac compile small_decoder.py:methods -t ethos-u85-256 --format c -o build"""
    torch.manual_seed(0)
    model, texts = trained(), sequences(8)
    prompts, steps = texts[:, :PROMPT], texts[:, PROMPT:LENGTH].reshape(-1, 1)
    return {"prefill": (model.prefill, prompts[:1], prompts), "decode": (model.decode, steps[:1], steps)}


def generate(prefill, decode, prompt):
    tokens = [prefill(prompt).argmax(-1, keepdim=True)]
    while PROMPT + len(tokens) <= LENGTH:
        tokens.append(decode(tokens[-1]).argmax(-1, keepdim=True))
    return torch.cat(tokens, 1)[0].tolist()


if __name__ == "__main__":
    compiled = tosac.compile_methods(methods(), target="ethos-u85-256", formats="c")
    compiled.save("build/decoder")
    print(compiled.report)
    print("3 8 13 18 ->", *generate(compiled["prefill"], compiled["decode"], torch.tensor([[3, 8, 13, 18]])))
