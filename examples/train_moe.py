"""Trains a small Mixture-of-Experts language model on bytes, with FSDP2 and expert parallelism.

    torchrun --nproc-per-node 2 examples/train_moe.py --recipe nvfp4

The script uses NCCL on GPUs, and gloo on the CPU. The number of processes must divide both the 8 experts and
the batch size. The batches are the same whatever that number is, so the losses of runs can be compared.
"""

import argparse
import json
import os
import pydoc_data.topics
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from tqdm import trange

from prime_kernels import RECIPES, Experts
from prime_kernels.mxfp8_moe import all_to_all_combine, all_to_all_dispatch

BYTES, EXPERTS, TOP_K, HEAD_WIDTH = 256, 8, 2, 32
BALANCE_WEIGHT = 0.01


class ParallelExperts(nn.Module):
    """Splits the experts among the ranks, and sends each routed row to its expert's rank and back."""

    def __init__(self, width: int, mesh: DeviceMesh, options: dict[str, Any]) -> None:
        super().__init__()
        self.group, self.experts = mesh.get_group(), Experts(EXPERTS, width, width, device="meta", **options)
        self.experts.gate_up_proj, self.experts.down_proj = (
            nn.Parameter(distribute_tensor(torch.randn(EXPERTS, rows, width) / width**0.5, mesh, [Shard(0)]))
            for rows in (2 * width, width)
        )

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        order = ids.flatten().argsort(stable=True)
        # `sent` and `received` count rows. Both are indexed by [the other rank, the receiver's local expert].
        sent = ids.flatten().bincount(minlength=EXPERTS).view(self.group.size(), -1)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=self.group)
        sent_rows, received_rows = sent.sum(1).tolist(), received.sum(1).tolist()

        rows = all_to_all_dispatch(x[order // TOP_K], received_rows, sent_rows, self.group)
        # The rows arrive sorted by source rank, and by expert within each rank. `Experts` takes each row as a
        # token that chose one local expert. The router's weights are applied once the rows are back.
        local_ids = (torch.repeat_interleave(received.flatten()) % received.shape[1])[:, None]
        rows = self.experts(rows, local_ids, torch.ones_like(local_ids, dtype=torch.float32))
        rows = all_to_all_combine(rows, sent_rows, received_rows, self.group)
        return (rows[order.argsort()].unflatten(0, (-1, TOP_K)) * weights[..., None]).sum(1).to(x.dtype)


class Block(nn.Module):
    def __init__(self, width: int, mesh: DeviceMesh, options: dict[str, Any]) -> None:
        super().__init__()
        self.attention_norm, self.experts_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.router, self.experts = (
            nn.Linear(width, EXPERTS, bias=False),
            ParallelExperts(width, mesh, options),
        )

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the block's output, and an auxiliary loss that balances each sequence's routing."""
        query, key, value = (
            self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        )
        x = x + self.mix(
            scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2)
        )
        tokens = self.experts_norm(x)
        shares = self.router(tokens).float().softmax(-1)
        weights, ids = shares.topk(TOP_K)
        chosen = torch.zeros_like(shares).scatter(-1, ids, 1 / TOP_K)
        imbalance = EXPERTS * (shares.mean(1) * chosen.mean(1)).sum(-1).mean()
        return x + self.experts(*(part.flatten(0, 1) for part in (tokens, ids, weights))).view_as(
            x
        ), imbalance


class Model(nn.Module):
    def __init__(self, arguments: argparse.Namespace, mesh: DeviceMesh) -> None:
        super().__init__()
        width, options = (
            arguments.width,
            {"recipe": arguments.recipe, "four_over_six": arguments.four_over_six},
        )
        self.tokens, self.places = nn.Embedding(BYTES, width), nn.Embedding(arguments.length, width)
        for embedding in (self.tokens, self.places):
            nn.init.normal_(embedding.weight, std=0.1)
        self.blocks = nn.ModuleList(Block(width, mesh, options) for _ in range(arguments.layers))
        self.norm, self.head = nn.RMSNorm(width), nn.Linear(width, BYTES, bias=False)

    def forward(self, text: Tensor) -> tuple[Tensor, Tensor]:
        x, imbalances = self.tokens(text[:, :-1]) + self.places.weight, []
        for block in self.blocks:
            x, imbalance = block(x)
            imbalances.append(imbalance)
        logits = self.head(self.norm(x)).float()
        return cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten()), torch.stack(imbalances).mean()


def sharded_model(arguments: argparse.Namespace, mesh: DeviceMesh) -> Model:
    torch.manual_seed(arguments.seed)
    model = Model(arguments, mesh)
    experts = {weight for name, weight in model.named_parameters() if ".experts." in name}
    for weight in experts:
        # An expert's gradient is the sum over all ranks' rows, whereas FSDP2 averages the other gradients
        # over the ranks. Divide, so that the two agree.
        weight.register_hook(lambda gradient: gradient / mesh.size())
    for module in (*model.blocks, model):
        policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
        fully_shard(module, mesh=mesh, mp_policy=policy, ignored_params=experts)
    return model


def backward(model: Model, batch: Tensor, mesh: DeviceMesh) -> float:
    """Runs forward and backward on this rank's share of the batch, and returns the whole batch's loss."""
    loss, imbalance = model(batch.chunk(mesh.size())[mesh.get_rank()].to(mesh.device_type))
    (loss + BALANCE_WEIGHT * imbalance).backward()
    dist.all_reduce(total := loss.detach().clone())
    return total.item() / mesh.size()


def train(arguments: argparse.Namespace, text: bytes, mesh: DeviceMesh) -> list[float]:
    model, losses = sharded_model(arguments, mesh), []
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95))
    windows = torch.tensor(list(text)).unfold(0, arguments.length + 1, 1)
    generator = torch.Generator().manual_seed(arguments.seed)
    for step in (progress := trange(arguments.steps, unit="step", disable=mesh.get_rank() > 0)):
        optimizer.param_groups[0]["lr"] = 3e-3 * min((step + 1) / 20, 1 - step / arguments.steps)
        losses.append(
            backward(
                model, windows[torch.randint(len(windows), (arguments.batch,), generator=generator)], mesh
            )
        )
        optimizer.step()
        optimizer.zero_grad()
        progress.set_postfix(loss=losses[-1], refresh=False)
    return losses


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--recipe", choices=RECIPES, default="nvfp4", help="the experts' recipe (default: %(default)s)"
    )
    parser.add_argument(
        "--four-over-six", action="store_true", help="give each NVFP4 block the better of two scales"
    )
    parser.add_argument(
        "--text", type=Path, help="any file to train on (default: Python's language reference)"
    )
    parser.add_argument("--losses", type=Path, metavar="FILE", help="write each step's loss to FILE, as JSON")
    for name, default, meaning in (
        ("steps", 400, "the number of training steps"),
        ("batch", 32, "the number of sequences in a step, over all processes"),
        ("length", 128, "the number of bytes in a sequence"),
        ("width", 256, "the hidden size, which is also the experts' intermediate size"),
        ("layers", 4, "the number of layers"),
        ("seed", 0, "the seed of the weights and of the batches"),
    ):
        parser.add_argument(f"--{name}", type=int, default=default, help=f"{meaning} (default: %(default)s)")
    return parser


def main() -> None:
    parser = make_parser()
    arguments = parser.parse_args()
    if "WORLD_SIZE" not in os.environ:
        parser.error("start this with torchrun")
    ranks = int(os.environ["WORLD_SIZE"])
    if (
        min(arguments.steps, arguments.batch, arguments.length, arguments.width, arguments.layers) < 1
        or arguments.width % HEAD_WIDTH
    ):
        parser.error(f"each size must be positive, and --width a multiple of {HEAD_WIDTH}")
    if EXPERTS % ranks or arguments.batch % ranks:
        parser.error(f"the {ranks} processes must divide the {EXPERTS} experts and --batch")
    if arguments.losses and not arguments.losses.parent.is_dir():
        parser.error(f"--losses: there is no folder {arguments.losses.parent}")
    try:
        text = (
            arguments.text.read_bytes()
            if arguments.text
            else "\n".join(pydoc_data.topics.topics.values()).encode()
        )
    except OSError as error:
        parser.error(f"--text: {error}")
    if len(text) <= arguments.length:
        parser.error(f"--text must have more than --length bytes, but has {len(text)}")

    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    mesh = init_device_mesh("cuda" if torch.cuda.is_available() else "cpu", (ranks,))
    losses = train(arguments, text, mesh)
    if mesh.get_rank() == 0:
        last = losses[-50:]
        print(f"mean loss of the last {len(last)} steps: {sum(last) / len(last):.4f} nats a byte")
        if arguments.losses:
            arguments.losses.write_text(json.dumps(losses))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
