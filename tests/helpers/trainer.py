"""Stand-ins for Prime-RL's MoE layers, in plain torch, with the names and calls that `apply` relies on.

Each layer's own forward is also the tests' reference. `Older` follows Prime-RL before `set_compute`, as at
commit 559b44772, and `Later` follows Prime-RL with `set_compute`.
"""

from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.nn.functional import all_to_all_single
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn.functional import gelu, one_hot, relu, silu

EXPERTS, TOP_K, DIM, INNER = 6, 2, 64, 96


def weight(*shape):
    return nn.Parameter(torch.randn(shape) / 8)


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def clamped(gate, up):
    gate = gate.clamp(max=7)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)


def each_group(expert, x, counts, experts):
    """Runs each group of rows through its expert. `counts` may repeat the experts for each rank."""
    groups = x.float().split(counts.long().tolist())
    return torch.cat([expert(rows, index % experts) for index, rows in enumerate(groups)]).to(x.dtype)


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = weight(EXPERTS, DIM)

    def forward(self, x, bias=None, routed_experts=None):
        shares = (x.float() @ self.gate.float().T).softmax(-1)
        ids = shares.topk(TOP_K).indices if routed_experts is None else routed_experts
        scores = shares.gather(1, ids)
        return scores, ids, one_hot(ids, EXPERTS).sum((0, 1)), scores.detach().sum()


def reorder(scores, ids):
    order = ids.flatten().argsort(stable=True)
    return scores.flatten()[order], order // TOP_K, one_hot(ids, EXPERTS).sum((0, 1))


def weighted(experts, x, tokens, counts, scores, before=False):
    if before:
        return experts((x[tokens] * scores[:, None]).to(x.dtype), counts)
    return (experts(x[tokens], counts) * scores[:, None]).to(x.dtype)


def dispatch(experts, x, scores, ids, before=False):
    scores, tokens, counts = reorder(scores, ids)
    return torch.zeros_like(x).index_add(0, tokens, weighted(experts, x, tokens, counts, scores, before))


class Counting(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.router, self.experts, self.expert_bias = Router(), experts, None
        self.shared_expert = nn.Linear(DIM, DIM, bias=False)
        self.register_buffer("tokens_per_expert", torch.zeros(EXPERTS))
        self.register_buffer("routing_confidence_sum", torch.zeros(()))

    def forward(self, x, routed_experts=None):
        tokens, replayed = x.view(-1, DIM), None if routed_experts is None else routed_experts.view(-1, TOP_K)
        scores, ids, counts, confidence = self.router(tokens, routed_experts=replayed)
        self.tokens_per_expert.add_(counts)
        self.routing_confidence_sum.add_(confidence)
        return (self.routed(tokens, scores, ids) + self.shared_expert(tokens)).view_as(x)


class Older:
    class GroupedExperts(nn.Module):
        def __init__(self, inner=INNER):
            super().__init__()
            self.w1, self.w3 = weight(EXPERTS, inner, DIM), weight(EXPERTS, inner, DIM)
            self.w2, self.fp8 = weight(EXPERTS, DIM, inner), False

        def forward(self, x, counts):
            w1, w2, w3 = (local(weight).float().mT for weight in (self.w1, self.w2, self.w3))
            return each_group(lambda x, e: (silu(x @ w1[e]) * (x @ w3[e])) @ w2[e], x, counts, len(w1))

    class NonGatedGroupedExperts(nn.Module):
        def __init__(self):
            super().__init__()
            self.w1, self.w2, self.w3 = weight(EXPERTS, INNER, 32), weight(EXPERTS, 32, INNER), weight(0)

        def forward(self, x, counts):
            w1, w2 = (local(weight).float().mT for weight in (self.w1, self.w2))
            return each_group(lambda x, e: relu(x @ w1[e]).square() @ w2[e], x, counts, len(w1))

    class GptOssGroupedExperts(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate_up_proj, self.down_proj = weight(EXPERTS, DIM, 2 * INNER), weight(EXPERTS, INNER, DIM)
            self.gate_up_proj_bias, self.down_proj_bias = weight(EXPERTS, 2 * INNER), weight(EXPERTS, DIM)

        def forward(self, x, counts):
            def expert(x, e):
                both = x @ self.gate_up_proj[e].float() + self.gate_up_proj_bias[e]
                return (
                    clamped(both[:, ::2], both[:, 1::2]) @ self.down_proj[e].float() + self.down_proj_bias[e]
                )

            return each_group(expert, x, counts, EXPERTS)

    class MoE(Counting):
        def __init__(self, before=False, **shape):
            super().__init__(Older.GroupedExperts(**shape))
            self.score_before_experts, self.fused_kernel, self.reorderer = before, None, reorder

        def _run_routed_experts(self, x, tokens, counts, scores):
            return weighted(self.experts, x, tokens, counts, scores, self.score_before_experts)

        def routed(self, x, scores, ids):
            if self.fused_kernel:
                return self._run_fused_routed_experts(x, ids, scores)
            return dispatch(self.experts, x, scores, ids, self.score_before_experts)

    class LatentMoE(Counting):
        def __init__(self):
            super().__init__(Older.NonGatedGroupedExperts())
            self.fc1_latent_proj, self.fc2_latent_proj = nn.Linear(DIM, 32, False), nn.Linear(32, DIM, False)
            self.routed_scaling_factor = 2.5

        def routed(self, x, scores, ids):
            latent = dispatch(self.experts, self.fc1_latent_proj(x), scores, ids)
            return self.fc2_latent_proj(latent * self.routed_scaling_factor)

    class GptOssMoE(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.experts = Router(), Older.GptOssGroupedExperts()

        def router(self, x):
            return self.gate(x)[:3]

        def forward(self, hidden_states):
            tokens = hidden_states.view(-1, DIM)
            scores, ids, _ = self.router(tokens)
            return dispatch(self.experts, tokens, scores, ids).view_as(hidden_states), scores


def any_silu(gate, up):
    return silu(up) if gate is None else silu(gate) * up


def any_relu2(gate, up):
    return relu(up).square() if gate is None else relu(gate).square() * up


def any_gelu(gate, up):
    return gelu(up) if gate is None else gelu(gate) * up


ACTIVATIONS = {"silu": any_silu, "relu2": any_relu2, "gelu": any_gelu, "clamped_swiglu": clamped}


class Later:
    class LocalTokenDispatcher:
        def run(self, x, scores, ids, experts, *, score_before_experts):
            return dispatch(experts, x, scores, ids, score_before_experts)

        def synchronize(self):
            pass

    class TorchTokenDispatcher(LocalTokenDispatcher):
        """Acts as Prime-RL's dispatcher does on one rank: padding rows follow the last group."""

        def run(self, x, scores, ids, experts, *, score_before_experts):
            def padded(rows, counts):
                return experts(torch.cat([rows, torch.full_like(rows[:9], torch.nan)]), counts)[:-9]

            return dispatch(padded, x, scores, ids, score_before_experts)

    class FusedTokenDispatcher:
        pass

    class MegaMoeTokenDispatcher:
        pass

    class OverlappedMoETokenDispatcher(TorchTokenDispatcher):
        pass

    class GroupedExperts(nn.Module):
        def __init__(self, activation="silu", gated=True, fused=False, bias=False):
            super().__init__()
            self.gate_up_proj = weight(EXPERTS, 2 * INNER, DIM) if fused else None
            self.gate_proj = weight(EXPERTS, INNER, DIM) if gated and not fused else None
            self.up_proj = None if fused else weight(EXPERTS, INNER, DIM)
            self.down_proj = weight(EXPERTS, DIM, INNER)
            self.gate_proj_bias = weight(EXPERTS, INNER) if bias and gated else None
            self.up_proj_bias = weight(EXPERTS, INNER) if bias else None
            self.down_proj_bias = weight(EXPERTS, DIM) if bias else None
            self.activation, self.compute = SimpleNamespace(apply=ACTIVATIONS[activation]), Later.in_torch

        def set_compute(self, compute):
            compute.validate(self)
            self.compute = compute

        def forward(self, x, counts):
            return self.compute(self, x, counts)

    @staticmethod
    def in_torch(module, x, counts):
        def project(x, e, matrix, bias):
            return None if matrix is None else x @ matrix[e].float().T + (0 if bias is None else bias[e])

        def expert(x, e):
            hidden = project(x, e, gate, module.gate_proj_bias), project(x, e, up, module.up_proj_bias)
            return project(module.activation.apply(*hidden), e, module.down_proj, module.down_proj_bias)

        gate, up = (
            (module.gate_proj, module.up_proj)
            if module.gate_up_proj is None
            else module.gate_up_proj.chunk(2, 1)
        )
        live = int(counts.sum())
        return torch.cat([each_group(expert, x[:live], counts, EXPERTS), torch.zeros_like(x[live:])])

    class MoE(Counting):
        def __init__(self, dispatcher="LocalTokenDispatcher", before=False, **experts):
            super().__init__(Later.GroupedExperts(**experts))
            self.token_dispatcher, self.score_before_experts = getattr(Later, dispatcher)(), before

        def set_token_dispatcher(self, dispatcher):
            self.token_dispatcher = dispatcher

        def routed(self, x, scores, ids):
            before = self.score_before_experts
            out = self.token_dispatcher.run(x, scores, ids, self.experts, score_before_experts=before)
            self.token_dispatcher.synchronize()
            return out


class Lora(nn.Module):
    def __init__(self, base_layer):
        super().__init__()
        self.base_layer = base_layer


class MultiLoRAModule(Lora):
    """Holds two adapters, of which the second owns all the tokens.

    The forward, which is the reference, adds that adapter's scaled `B @ A` to each weight.
    """

    PAIRS = ()

    def __init__(self, base_layer, dropout=0):
        super().__init__(base_layer.requires_grad_(False))
        self.n_adapters, self.lora_dropout = 2, nn.Dropout(dropout) if dropout else nn.Identity()
        self._lora_num_tokens, self._scaling_factors = torch.tensor([0, 60]), torch.tensor([5.0, 1.5])
        for pair, name in self.PAIRS:
            base_weight = getattr(base_layer, name)
            _, n, k = (base_weight.mT if name.endswith("proj") else base_weight).shape
            for side, shape in (("A", (3, k)), ("B", (n, 3))):
                setattr(
                    self, f"{pair}_lora_{side}", nn.ParameterList(weight(EXPERTS, *shape) for _ in range(2))
                )

    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(self.base_layer, name)

    def forward(self, x, counts):
        weights = {}
        for pair, name in self.PAIRS:
            a, b = (getattr(self, f"{pair}_lora_{side}")[1].float() for side in "AB")
            weights[name] = getattr(self, name) + 1.5 * ((b @ a).mT if name.endswith("proj") else b @ a)
        return torch.func.functional_call(self.base_layer, weights, (x, counts))


class MultiLoRAGroupedExperts(MultiLoRAModule):
    PAIRS = ("w1", "w1"), ("w2", "w2"), ("w3", "w3")


class MultiLoRANonGatedGroupedExperts(MultiLoRAModule):
    PAIRS = ("w1", "w1"), ("w2", "w2")


class MultiLoRAGptOssGroupedExperts(MultiLoRAModule):
    PAIRS = ("gate_up", "gate_up_proj"), ("down", "down_proj")


def with_lora(make, **options):
    layer = make()
    layer.experts = globals()[f"MultiLoRA{type(layer.experts).__name__}"](layer.experts, **options)
    return layer


def parallelize(experts, mesh):
    """Sets up expert parallelism as Prime-RL does before `set_compute`.

    Hooks on the experts exchange the rows, which arrive sorted by source rank and then by expert.
    """
    splits = []

    def exchange(rows, received, sent):
        return all_to_all_single(rows.new_empty(sum(received), rows.shape[1]), rows, received, sent)

    def before(module, inputs):
        rows, sent = inputs
        dist.all_to_all_single(received := torch.empty_like(sent), sent)
        splits[:] = (counts.view(mesh.size(), -1).sum(1).tolist() for counts in (received, sent))
        return exchange(rows, *splits), received

    for name, parameter in experts.named_parameters():
        setattr(experts, name, nn.Parameter(distribute_tensor(parameter, mesh, [Shard(0)])))
    experts.register_forward_pre_hook(before)
    experts.register_forward_hook(lambda module, inputs, rows: exchange(rows, *splits[::-1]))
