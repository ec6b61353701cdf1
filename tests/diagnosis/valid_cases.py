"""Valid training steps that resemble faults."""

import copy
import itertools
import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical, constraints
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import hierloss as hl
from hierloss.derived import constrained
from tests.diagnosis.factories import (
    CLASSES,
    INPUTS,
    TARGETS,
    Network,
    build_case,
    build_loss_case,
    compute_mse,
    create_scalar,
    create_sgd,
    run_update,
)

VALID_CASES = {}


def register_valid_case(build):
    VALID_CASES[build.__name__.removeprefix("build_")] = build
    return build


def register_valid_loss(compute_loss, output_count=3, name=None, **attributes):
    name = name or compute_loss.__name__.removeprefix("compute_")
    VALID_CASES[name] = partial(build_loss_case, compute_loss, output_count, attributes)
    return compute_loss


class Sign(torch.autograd.Function):
    forward = staticmethod(lambda ctx, inputs: inputs.sign())
    backward = staticmethod(lambda ctx, gradient: gradient)


def apply_straight_through(hard, soft):
    return soft + (hard - soft).detach()


def compute_cross_entropy(logits):
    return F.cross_entropy(logits, CLASSES)


CAUSAL_MASK = torch.ones(8, 8, dtype=torch.bool).triu(1)

for name, compute_loss in {
    "straight_through": lambda model: compute_cross_entropy(
        model.head(apply_straight_through(model.body(INPUTS).round(), model.body(INPUTS)))
    ),
    "straight_through_loss": lambda model: apply_straight_through(
        (model(INPUTS).argmax(1) != CLASSES).float().mean(), compute_cross_entropy(model(INPUTS))
    ),
    "straight_through_function": lambda model: compute_cross_entropy(
        model.head(Sign.apply(model.body(INPUTS)))
    ),
    "hard_gumbel": lambda model: compute_cross_entropy(F.gumbel_softmax(model(INPUTS), hard=True)),
    "stop_gradient": lambda model: -F.cosine_similarity(model(INPUTS), model(INPUTS + 0.1).detach()).mean(),
    "pseudo_labels": lambda model: (
        compute_cross_entropy(model(INPUTS)) + F.cross_entropy(model(INPUTS + 1), model(INPUTS).argmax(1))
    ),
    "loss_normalizer": lambda model: sum(
        term / term.detach() for term in (compute_cross_entropy(model(INPUTS)), model(INPUTS).square().mean())
    ),
    "focal_weights": lambda model: (
        (1 - model(INPUTS).softmax(1).detach()) * -model(INPUTS).log_softmax(1)
    ).mean(),
    "constant_after_logging": lambda model: (
        compute_cross_entropy(model(INPUTS)).item(),
        compute_cross_entropy(model(INPUTS)) + 0.5 * math.log(2 * math.pi),
    )[1],
    "causal_mask": lambda model: compute_cross_entropy(
        (model(INPUTS) @ model(INPUTS).T).masked_fill(CAUSAL_MASK, -math.inf).softmax(1) @ model(INPUTS)
    ),
    "masked_logits": lambda model: F.cross_entropy(
        model(INPUTS) + torch.tensor([0, 0, -math.inf]), CLASSES % 2
    ),
    "infinite_slope_masked_by_relu": lambda model: model(INPUTS).relu().sqrt().mean(),
    "infinite_slope_beyond_a_clamp": lambda model: model(INPUTS).clamp(min=0).sqrt().mean(),
    "checkpointed": lambda model: compute_cross_entropy(
        model.head(checkpoint(model.body, INPUTS, use_reentrant=False))
    ),
    "checkpointed_reentrant": lambda model: compute_cross_entropy(
        checkpoint(model.head, model.body(INPUTS), use_reentrant=True)
    ),
    "margin_satisfied": lambda model: (model(INPUTS) - 100).relu().mean(),
    "margin_satisfied_on_selected_rows": lambda model: (
        (model(INPUTS) - 100).relu()[CLASSES > 0].view(-1).mean()
    ),
    "centered_rewards": lambda model: (model(INPUTS) - model(INPUTS).detach().mean()).mean(),
    "jacobian_by_torch_func": lambda model: torch.vmap(torch.func.jacrev(model))(INPUTS).square().mean(),
    "in_place_on_a_buffer": lambda model: compute_cross_entropy(
        torch.zeros(8, 3).index_add_(0, torch.arange(8), model(INPUTS)).relu_()
    ),
}.items():
    register_valid_loss(compute_loss, name=name)

for name, compute_loss in {
    "unused_head": lambda model: compute_cross_entropy(model(INPUTS)),
    "head_only_logged": lambda model: (
        model.extra(INPUTS).mean().item(),
        0.5 * compute_cross_entropy(model(INPUTS)),
    )[1],
    "head_with_zero_weight": lambda model: (
        compute_cross_entropy(model(INPUTS)) + 0.0 * model.extra(INPUTS).relu().mean()
    ),
    "head_without_labels": lambda model: (
        compute_cross_entropy(model(INPUTS)) + (model.extra(INPUTS) * torch.zeros(8, 1)).sum()
    ),
    "probe_on_detached_features": lambda model: (
        compute_cross_entropy(model(INPUTS)) + compute_mse(model.extra(model(INPUTS).detach()))
    ),
    "shape_only": lambda model: compute_cross_entropy(
        model(INPUTS) + torch.zeros_like(model.extra(INPUTS)).type_as(model.extra.weight)
    ),
}.items():
    register_valid_loss(compute_loss, name=name, extra=nn.Linear(3, 1))


@register_valid_loss
def compute_reordered_straight_through(model):
    loss = compute_cross_entropy(model(INPUTS))
    return loss - loss.detach() + loss.round().detach()


@register_valid_loss
def compute_self_distillation(model):
    log_targets = model(2 * INPUTS).detach().log_softmax(1)
    return (log_targets.exp() * (log_targets - model(INPUTS).log_softmax(1))).sum()


@register_valid_loss
def compute_loss_normalized_by_item(model):
    loss = compute_cross_entropy(model(INPUTS))
    return loss / loss.item() + model(INPUTS).mean()


@register_valid_loss
def compute_log_sum_exp(model):
    logits = model(INPUTS)
    maximum = model(INPUTS).max().detach()
    return maximum + (logits - maximum).exp().sum().log()


@partial(register_valid_loss, critic=nn.Linear(3, 1))
def compute_policy_gradient_with_baseline(model):
    policy = Categorical(logits=model(INPUTS))
    value = model.critic(INPUTS)
    action = policy.sample()
    return (
        -(policy.log_prob(action) * (TARGETS - value.detach())[:, 0]).mean()
        + compute_mse(value)
        - policy.entropy().mean()
    )


@partial(register_valid_loss, codes=nn.Parameter(torch.eye(6)))
def compute_vector_quantizer_loss(model):
    latent = model.body(INPUTS)
    code = model.codes[torch.cdist(latent, model.codes).argmin(1)]
    return (
        compute_cross_entropy(model.head(apply_straight_through(code, latent)))
        + F.mse_loss(code, latent.detach())
        + F.mse_loss(latent, code.detach()) / 4
    )


@partial(register_valid_loss, points=INPUTS.clone().requires_grad_())
def compute_gradient_penalty_on_stored_points(model):
    (gradient,) = torch.autograd.grad(model(model.points).sum(), model.points, create_graph=True)
    return (gradient.norm(dim=1) - 1).square().mean()


@partial(register_valid_loss, rnn=nn.GRU(3, 3), state=None)
def compute_truncated_backpropagation_loss(model):
    outputs, state = model.rnn(INPUTS, model.state)
    model.state = state.detach()
    return compute_cross_entropy(model(outputs))


@partial(
    register_valid_loss, critic=[nn.Linear(3, 3).eval()], teacher=[nn.Linear(3, 3).requires_grad_(False)]
)
def compute_loss_with_frozen_networks_in_lists(model):
    return F.mse_loss(model.critic[0](model(INPUTS)), model.teacher[0](INPUTS))


@register_valid_loss
def compute_adversarial_loss(model):
    inputs = INPUTS.clone().requires_grad_()
    compute_cross_entropy(model(inputs)).backward()
    return compute_cross_entropy(model(INPUTS + 0.1 * inputs.grad.sign()))


@register_valid_loss
def compute_meta_learning_loss(model):
    weights = dict(model.named_parameters())
    gradients = torch.autograd.grad(compute_cross_entropy(model(INPUTS)), list(weights.values()))
    adapted = {
        name: weight - 0.1 * gradient
        for (name, weight), gradient in zip(weights.items(), gradients, strict=True)
    }
    return compute_cross_entropy(torch.func.functional_call(model, adapted, INPUTS))


for name, create_layer in {
    "batch_norm_after_bias": lambda: nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout()),
    "transformer": lambda: nn.TransformerEncoderLayer(3, 1, 8),
    "spectral_norm": lambda: parametrizations.spectral_norm(nn.Linear(3, 3)),
    "old_spectral_norm": lambda: nn.utils.spectral_norm(nn.Linear(3, 3)),
    "orthogonal": lambda: parametrizations.orthogonal(nn.Linear(3, 3)),
    "pruned": lambda: prune.l1_unstructured(nn.Linear(3, 3), "weight", 0.5),
    **({"scripted": lambda: torch.jit.script(nn.Linear(3, 3))} if hasattr(torch.jit, "script") else {}),
    "lazy": lambda: nn.LazyLinear(3),
    "compiled": lambda: torch.compile(nn.Linear(3, 3), backend="eager"),
}.items():
    VALID_CASES[name] = lambda create_layer=create_layer: build_case(
        nn.Sequential(create_layer(), Network()), lambda model: compute_mse(model(INPUTS) - model(-INPUTS))
    )


@register_valid_case
def build_derived_rate():
    return build_case(
        Network(rate=constrained(0.3, constraints.unit_interval)),
        lambda model: compute_mse(model(INPUTS) * model.rate),
    )


@register_valid_case
def build_stored_weight_view():
    model = Network()
    model.transposed = model.head.weight.t()
    return build_case(model, lambda model: compute_mse(model.body(INPUTS) @ model.transposed))


@register_valid_case
def build_target_network_in_the_optimizer():
    model = Network()
    both = nn.ModuleDict({"online": model, "target": copy.deepcopy(model)})
    return build_case(
        both,
        lambda model: F.mse_loss(
            model.online(INPUTS), TARGETS + 0.9 * torch.no_grad()(model.target)(-INPUTS)
        ),
    )


@register_valid_case
def build_frozen_body_in_eval_mode():
    model = Network()
    model.body.eval()
    return build_case(model, lambda model: compute_mse(model.head(model.body(INPUTS).detach())))


@register_valid_case
def build_group_frozen_by_its_rate():
    model = Network()
    groups = [{"params": model.body.parameters(), "lr": 0.0}, {"params": model.head.parameters()}]
    return build_case(model, optimizer=torch.optim.SGD(groups, lr=0.1))


@register_valid_case
def build_zero_adapter_with_warm_up_from_zero():
    model = Network(down=nn.Linear(3, 2), up=nn.Linear(2, 1, bias=False), gate=create_scalar(0.0))
    nn.init.zeros_(model.up.weight)
    _, optimizer, run_inner_step = build_case(
        model, lambda model: compute_mse(model.gate.tanh() * model(INPUTS) + model.up(model.down(INPUTS)))
    )
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step_count: step_count / 1e4)
    return model, optimizer, lambda: (run_inner_step(), scheduler.step())


@register_valid_case
def build_scaler_that_skips_its_first_steps():
    model = Network()
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24)
    optimizer = create_sgd(model)

    def run_step():
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = compute_mse(model(INPUTS))
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()

    return model, optimizer, run_step


@register_valid_case
def build_lbfgs():
    model = Network()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")

    def run_closure():
        optimizer.zero_grad()
        loss = compute_mse(model(INPUTS))
        loss.backward()
        return loss

    return model, optimizer, lambda: optimizer.step(run_closure)


@register_valid_case
def build_loss_summed_over_sixteen_calls():
    model = Network()
    losses = []
    optimizer = create_sgd(model)

    def run_step():
        losses.append(compute_mse(model(INPUTS)))
        if len(losses) == 16:
            run_update(optimizer, sum(losses) / 16)
            losses.clear()

    return model, optimizer, run_step


@register_valid_case
def build_critic_five_times_per_generator_step():
    model = nn.ModuleDict({"generator": nn.Linear(3, 3), "critic": Network()})
    optimizers = [create_sgd(model.generator), create_sgd(model.critic)]
    counter = itertools.count(1)

    def run_step():
        fake = model.generator(INPUTS)
        run_update(optimizers[1], model.critic(fake.detach()).mean() - model.critic(INPUTS).mean())
        for weight in model.critic.parameters():
            weight.data.clamp_(-0.5, 0.5)
        if next(counter) % 5 == 0:
            run_update(optimizers[0], -model.critic(fake).mean())

    return model, optimizers, run_step


@register_valid_case
def build_one_loss_for_two_optimizers_in_turn():
    model = nn.ModuleDict({"first": Network(), "second": Network()})
    optimizers = [create_sgd(model.first), create_sgd(model.second)]

    def run_step():
        for optimizer in optimizers:
            model.zero_grad()
            first_output = model.first(INPUTS)
            second_output = model.second(INPUTS)
            first_loss = F.mse_loss(first_output, second_output.detach())
            second_loss = F.mse_loss(second_output, first_output.detach())
            run_update(optimizer, first_loss + second_loss)

    return model, optimizers, run_step


@register_valid_case
def build_sharpness_aware():
    model = Network()
    optimizer = create_sgd(model)

    def run_step():
        optimizer.zero_grad()
        compute_mse(model(INPUTS)).backward()
        perturbations = [(weight, 0.05 * weight.grad) for weight in model.parameters()]
        for weight, perturbation in perturbations:
            weight.data.add_(perturbation)
        optimizer.zero_grad()
        compute_mse(model(INPUTS)).backward()
        for weight, perturbation in perturbations:
            weight.data.sub_(perturbation)
        optimizer.step()

    return model, optimizer, run_step


@register_valid_case
def build_binary_weights_swapped_in():
    model = Network()
    optimizer = create_sgd(model)

    def run_step():
        full_precision_weight = model.head.weight.data
        model.head.weight.data = full_precision_weight.sign()
        optimizer.zero_grad()
        compute_mse(model(INPUTS)).backward()
        model.head.weight.data = full_precision_weight
        optimizer.step()

    return model, optimizer, run_step


@register_valid_case
def build_manual_chain_rule():
    model = Network()
    optimizer = create_sgd(model)

    def run_step():
        optimizer.zero_grad()
        hidden = model.body(INPUTS)
        detached_hidden = hidden.detach().requires_grad_()
        (compute_mse(model.head(detached_hidden)) + detached_hidden.square().mean()).backward()
        hidden.backward(detached_hidden.grad)
        optimizer.step()

    return model, optimizer, run_step


@register_valid_case
def build_float32_master_weights():
    model = Network(norm=nn.LayerNorm(3)).bfloat16()
    masters = [weight.detach().float().requires_grad_() for weight in model.parameters()]
    optimizer = torch.optim.Adam(masters, lr=1e-4)

    def run_step():
        model.zero_grad()
        compute_mse(model(model.norm(INPUTS.bfloat16())).float()).backward()
        for master, weight in zip(masters, model.parameters(), strict=True):
            master.grad = weight.grad.float()
        optimizer.step()
        for master, weight in zip(masters, model.parameters(), strict=True):
            weight.data.copy_(master)

    return model, optimizer, run_step


@register_valid_case
def build_manual_snapshots():
    model = Network()
    optimizer = create_sgd(model)

    def run_step():
        total = 0
        for frame in INPUTS.split(2):
            weights = {name: weight.clone() for name, weight in model.named_parameters()}
            output = torch.func.functional_call(model, weights, frame)
            run_update(optimizer, output.square().mean(), retain_graph=True)
            total = total + output.mean()
        run_update(optimizer, (total - 1) ** 2)

    return model, optimizer, run_step


def build_loop_case(policy, shares_optimizer, **options):
    model = Network()
    levels = [hl.Level("frame", F.mse_loss), hl.Level("clip", F.mse_loss, aggregate="sum")]
    factory = partial(torch.optim.Adam, lr=0.01, fused=True)
    loop = hl.Loop(
        model, factory(model.parameters()) if shares_optimizer else factory, levels, policy, **options
    )
    batch = hl.Clips(INPUTS.view(2, 4, 3), {"frame": TARGETS.view(2, 4, 1), "clip": TARGETS[:2]})
    return model, loop.optimizers, lambda: loop.step(batch)


for policy in ("recompute", "snapshot", "joint"):
    VALID_CASES[f"loop_{policy}"] = partial(build_loop_case, policy, shares_optimizer=False)
    VALID_CASES[f"loop_{policy}_replayed"] = partial(
        build_loop_case, policy, shares_optimizer=True, memory_budget=1
    )


register_valid_loss(
    lambda model: (model(INPUTS) - model.teacher(INPUTS).detach()).square().mean(),
    name="unrelated_teacher_in_the_optimizer",
    teacher=nn.Linear(3, 3),
)


@register_valid_loss
def compute_vectorized_jacobian(model):
    return (
        torch.autograd.functional.jacobian(model, INPUTS[0], create_graph=True, vectorize=True).square().sum()
    )


@register_valid_loss
def compute_loss_with_new_state_that_requires_grad(model):
    model.state = torch.zeros(3, requires_grad=True)
    return compute_cross_entropy(model(INPUTS + model.state))


@register_valid_case
def build_invariance_penalty_through_a_dummy_parameter():
    dummy = create_scalar(1.0)

    def compute_loss(model):
        risk = compute_mse(model(INPUTS) * dummy)
        return risk + torch.autograd.grad(risk, dummy, create_graph=True)[0].square()

    return build_case(Network(), compute_loss)


@register_valid_case
def build_total_with_backpropagated_loss():
    model = Network()
    optimizer = create_sgd(model)

    def run_step():
        optimizer.zero_grad()
        (first := compute_mse(model(INPUTS))).backward()
        (compute_mse(model(-INPUTS)) + first.detach()).backward()
        optimizer.step()

    return model, optimizer, run_step


@register_valid_case
def build_overflowing_batch_that_is_skipped():
    model = Network()
    scales = itertools.chain([1, math.inf], itertools.repeat(1))
    optimizer = create_sgd(model)

    def run_step():
        optimizer.zero_grad()
        compute_mse(model(INPUTS) * next(scales)).backward()
        if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            optimizer.step()

    return model, optimizer, run_step


@register_valid_case
def build_proximal_step_to_zero():
    model, optimizer, run_gradient_step = build_case(
        Network(shift=create_scalar(0.0)), lambda model: compute_mse(model(INPUTS) + model.shift)
    )

    def run_step():
        run_gradient_step()
        model.shift.data = F.softshrink(model.shift.data, 1.0)

    return model, optimizer, run_step


class MasterWeightOptimizer(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            master_weight = self.state[weight].setdefault("master_weight", weight.float())
            weight.copy_(master_weight.sub_(weight.grad.sign(), alpha=1e-5))


@register_valid_case
def build_optimizer_with_master_weights():
    model = Network().bfloat16()
    return build_case(
        model,
        lambda model: compute_mse(model(INPUTS.bfloat16()).float()),
        MasterWeightOptimizer(model.parameters(), {}),
    )


@register_valid_loss
def compute_divergence_with_a_fixed_scale(model):
    normal = torch.distributions.Normal  # it broadcasts the scale together with the mean
    return torch.distributions.kl_divergence(normal(model(INPUTS), 0.5), normal(0.0, 1.0)).mean()


@register_valid_case
def build_perfect_fit():
    model = Network()
    targets = model(INPUTS).detach()
    return build_case(model, lambda model: F.mse_loss(model(INPUTS), targets))


@register_valid_case
def build_least_squares_at_its_optimum():
    model = nn.Linear(3, 1, bias=False)
    model.weight.data = torch.linalg.lstsq(INPUTS, TARGETS).solution.T
    return build_case(model)


IMAGES = torch.randn(8, 3, 4, 4, generator=torch.Generator().manual_seed(1))
for name, create_norm in {
    "batch": partial(nn.BatchNorm2d, 3),
    "instance": partial(nn.InstanceNorm2d, 3),
    "group": partial(nn.GroupNorm, 3, 3),
}.items():
    register_valid_loss(
        lambda model: compute_cross_entropy(model(model.conv(IMAGES).relu().mean((2, 3)))),
        name=f"bias_and_gain_before_{name}_norm",
        conv=nn.Sequential(
            nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.Conv2d(3, 3, 3, groups=3), create_norm()
        ),
    )

for name, compute_loss in {
    "explicit_shift_before_batch_norm": lambda model: compute_cross_entropy(
        F.batch_norm(model(INPUTS) + model.shift, None, None, training=True)
    ),
    "shift_in_a_difference": lambda model: (
        ((model(INPUTS) + model.shift) - (model(-INPUTS) + model.shift) - 1).square().mean()
    ),
    "attention_pooling": lambda model: (model.score(INPUTS).softmax(0).T @ model(INPUTS) - 1).square().sum(),
    "small_significant_gradient": lambda model: compute_cross_entropy(
        model(INPUTS) + 1e-12 * model.score(INPUTS) * INPUTS
    ),
    "small_term": lambda model: compute_cross_entropy(model(INPUTS)) + 1e-12 * model(INPUTS).square().mean(),
    "margin_satisfied_in_one_term": lambda model: (
        compute_cross_entropy(model(INPUTS)) + (model(INPUTS) - 100).relu().square().mean()
    ),
    "triplet_margin_satisfied": lambda model: (
        compute_cross_entropy(model(INPUTS))
        + F.triplet_margin_loss(model(INPUTS), model(INPUTS), model(INPUTS) + 9)
    ),
    "free_bits": lambda model: (
        compute_cross_entropy(model(INPUTS)) + model(INPUTS).square().mean().clamp(min=50)
    ),
    "term_without_labels": lambda model: (
        compute_cross_entropy(model(INPUTS))
        + F.mse_loss(model(INPUTS) * (TARGETS > 9), INPUTS * (TARGETS > 9))
    ),
    "term_with_ignored_labels": lambda model: (
        compute_cross_entropy(model(INPUTS))
        + F.cross_entropy(model(INPUTS), CLASSES * 0 - 100, reduction="sum")
    ),
    "constant_term_with_zero_weight": lambda model: (
        compute_cross_entropy(model(INPUTS)) + 0 * model(INPUTS).softmax(1).mean()
    ),
    "entropy_bonus": lambda model: (
        compute_cross_entropy(model(INPUTS)) - 0.01 * Categorical(logits=model(INPUTS)).entropy().mean()
    ),
    "ratio_to_the_same_policy": lambda model: (
        compute_cross_entropy(model(INPUTS))
        + ((model(INPUTS) - model(INPUTS).detach()).exp() * TARGETS).mean()
    ),
    "balanced_routing": lambda model: (
        compute_cross_entropy(model(INPUTS)) + 3 * model(INPUTS).softmax(1).mean(0).square().sum()
    ),
}.items():
    register_valid_loss(compute_loss, name=name, shift=nn.Parameter(torch.zeros(1, 3)), score=nn.Linear(3, 1))


def build_anchored_case(lr):
    model = Network(3)
    initial_model = copy.deepcopy(model).requires_grad_(False)

    def compute_loss(model):
        distance = sum(
            (current - initial).square().sum()
            for current, initial in zip(model.parameters(), initial_model.parameters(), strict=True)
        )
        return (
            compute_cross_entropy(model(INPUTS))
            + distance
            + F.kl_div(model(INPUTS).log_softmax(1), initial_model(INPUTS).softmax(1), reduction="batchmean")
        )

    return build_case(model, compute_loss, torch.optim.Adam(model.parameters(), lr))


for lr in 1e-2, 1e-4, 1e-5, 1e-6:
    VALID_CASES[f"anchor_is_a_copy_{lr}"] = partial(build_anchored_case, lr)


@register_valid_case
def build_hooks_that_clip_and_add_noise():
    model = Network()
    model.head.weight.register_hook(lambda gradient: gradient.clamp(-1e-4, 1e-4))
    model.body[0].weight.register_hook(lambda gradient: gradient + torch.randn_like(gradient))
    return build_case(model)


@partial(register_valid_loss, query=nn.Linear(3, 3), key=nn.Linear(3, 3), gate=create_scalar(1e-9))
def compute_attention_with_small_gate(model):
    return compute_cross_entropy(
        model(INPUTS + model.gate * ((model.query(INPUTS) @ model.key(INPUTS).T).softmax(1) @ INPUTS))
    )


@register_valid_case
def build_transformer_in_bfloat16():
    def compute_loss(model):
        with torch.autocast("cpu"):
            return compute_cross_entropy(model(model.block(INPUTS)))

    return build_case(Network(3, block=nn.TransformerEncoderLayer(3, 1, 8)), compute_loss)


def build_replaced_gradient_case(write_gradient):
    model = Network()
    optimizer = create_sgd(model)

    def run_step():
        loss = compute_mse(model(INPUTS))
        gradients = torch.autograd.grad(loss, model.parameters(), retain_graph=True)
        loss.backward()
        for weight, gradient in zip(model.parameters(), gradients, strict=True):
            write_gradient(weight, gradient)
        optimizer.step()

    return model, optimizer, run_step


VALID_CASES["gradients_assigned"] = partial(
    build_replaced_gradient_case, lambda weight, gradient: setattr(weight, "grad", gradient)
)
VALID_CASES["gradients_copied_in"] = partial(
    build_replaced_gradient_case, lambda weight, gradient: weight.grad.copy_(gradient)
)


@register_valid_case
def build_shared_body_that_steps_after_both_heads():
    model = Network(other=nn.Linear(6, 1))
    optimizers = [create_sgd(model.head), create_sgd(model.other), create_sgd(model.body)]

    def run_step():
        model.zero_grad()
        compute_mse(model(INPUTS)).backward()
        optimizers[0].step()
        compute_mse(model.other(model.body(INPUTS))).backward()
        optimizers[1].step()
        optimizers[2].step()

    return model, optimizers, run_step


@register_valid_case
def build_head_that_accumulates_longer_than_the_body():
    model = Network()
    counter = itertools.count(1)
    optimizers = [create_sgd(model.body), create_sgd(model.head)]

    def run_step():
        compute_mse(model(INPUTS)).backward()
        for optimizer in optimizers[: 1 + (next(counter) % 3 == 0)]:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)

    return model, optimizers, run_step
