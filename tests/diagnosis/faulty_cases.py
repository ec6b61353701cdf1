"""Faulty training steps, each with the expected kind of finding and fragments of its text."""

import copy
import itertools
import math
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import hierloss as hl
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

FAULTY_CASES = {}


def register_fault(kind, *fragments):
    def register_builder(build):
        FAULTY_CASES[build.__name__.removeprefix("build_")] = build, kind, fragments
        return build

    return register_builder


def register_faulty_loss(name, kind, fragment, compute_loss, output_count=1, **attributes):
    """Register a case whose only fault is in `compute_loss`."""
    FAULTY_CASES[name] = partial(build_loss_case, compute_loss, output_count, attributes), kind, [fragment]


@register_fault("stale-graph", "`gain`", "hl.Derived", "model.parameters()")
def build_exp_in_init():
    return build_case(
        Network(gain=create_scalar(0.0).exp()), lambda model: compute_mse(model(INPUTS) * model.gain)
    )


@register_fault("stale-graph", "`first` and `second`")
def build_two_stale_attributes():
    raw = create_scalar(0.5)
    model = Network(raw=raw, first=raw.exp(), second=raw.sigmoid())
    return build_case(model, lambda model: compute_mse(model(INPUTS) * model.first + model.second))


@register_fault("stale-graph", "`shift`")
def build_stale_sum_without_error():
    raw = create_scalar(0.5)
    return build_case(Network(raw=raw, shift=raw + 1), lambda model: compute_mse(model(INPUTS) + model.shift))


@register_fault("stale-graph", "`halves[0]`")
def build_chunks_taken_in_init():
    raw = nn.Parameter(torch.ones(2))
    return build_case(
        Network(raw=raw, halves=raw.chunk(2)), lambda model: compute_mse(model(INPUTS) * model.halves[0])
    )


@register_fault("stale-graph", "prior.scale")
def build_distribution_built_in_init():
    raw = create_scalar(0.0)
    model = Network(raw=raw, prior=torch.distributions.Normal(0.0, raw.exp()))
    return build_case(model, lambda model: -model.prior.log_prob(model(INPUTS) - TARGETS).mean())


@register_fault("stale-graph", "`cache`")
def build_cached_on_first_use():
    def compute_loss(model):
        model.cache = model.raw.exp() if model.cache is None else model.cache
        return compute_mse(model(INPUTS) * model.cache)

    return build_case(Network(raw=create_scalar(0.0), cache=None), compute_loss)


@register_fault("stale-graph", "state[0]", "detach")
def build_lstm_state_not_detached():
    def compute_loss(model):
        outputs, model.state = model.rnn(INPUTS, model.state)
        return compute_mse(model(outputs))

    return build_case(Network(rnn=nn.LSTM(3, 3), state=None), compute_loss)


@register_fault("stale-graph", "`total`")
def build_total_never_reset():
    total = 0

    def compute_loss(model):
        nonlocal total
        total = total + compute_mse(model(INPUTS))
        return total

    return build_case(Network(), compute_loss, retain_graph=True)


@register_fault("stale-graph", "`center`")
def build_running_buffer_with_graph():
    def compute_loss(model):
        hidden = model.body(INPUTS)
        model.center = 0.9 * model.center + 0.1 * hidden.mean(0)
        return compute_mse(model.head(hidden - model.center))

    return build_case(Network(center=nn.Buffer(torch.zeros(6))), compute_loss)


@register_fault("stale-graph", "bank")
def build_memory_bank_with_graphs():
    bank = []

    def compute_loss(model):
        bank.append(model.body(INPUTS))
        return (bank[-1] @ torch.cat(bank).T).logsumexp(1).mean()

    return build_case(Network(), compute_loss)


@register_fault("stale-graph", "`features`")
def build_features_computed_before_the_loop():
    model = Network()
    features = model.body(INPUTS)
    return build_case(model, lambda model: compute_mse(model.head(features)))


@register_fault("stale-graph", "`hidden`", "add the losses")
def build_two_backwards_through_one_body():
    model = Network(other=nn.Linear(6, 1))
    optimizer = create_sgd(model)

    def run_step():
        hidden = model.body(INPUTS)
        compute_mse(model.head(hidden)).backward()
        run_update(optimizer, compute_mse(model.other(hidden)))

    return model, optimizer, run_step


@register_fault("stale-graph", "autocast")
def build_autocast_around_the_updates():
    model, optimizer, run_inner_step = build_case(Network(), lambda model: compute_mse(model(INPUTS).float()))

    def run_step():
        with torch.autocast("cpu"):
            run_inner_step()
            run_inner_step()

    return model, optimizer, run_step


@register_fault("stale-weights", "head.weight", "hl.Loop")
def build_frames_then_clip(**options):
    model = Network()
    optimizer = create_sgd(model, **options)

    def run_step():
        total = 0
        for frame in INPUTS.split(4):
            output = model(frame)
            run_update(optimizer, output.square().mean(), retain_graph=True)
            total = total + output.sum()
        run_update(optimizer, (total - 3) ** 2)

    return model, optimizer, run_step


@register_fault("stale-weights", "head.weight", "raises no error")
def build_frames_then_clip_fused():
    return build_frames_then_clip(fused=True)


@register_fault("stale-weights", "head.weight")
def build_clipped_through_data_before_backward():
    def compute_loss(model):
        value = compute_mse(model(INPUTS))
        model.head.weight.data.mul_(0.5)
        return value

    return build_case(Network(), compute_loss)


@register_fault("stale-weights", "head.weight")
def build_one_loss_for_several_epochs():
    model = Network()
    optimizer = create_sgd(model)

    def run_step():
        loss = compute_mse(model(INPUTS))
        for _ in range(3):
            run_update(optimizer, loss, retain_graph=True)

    return model, optimizer, run_step


@register_fault("stale-weights", "head.weight")
def build_loss_from_the_previous_call():
    model = Network()
    losses = []
    optimizer = create_sgd(model)

    def run_step():
        losses.append(compute_mse(model(INPUTS)))
        if len(losses) > 1:
            run_update(optimizer, losses.pop(0))

    return model, optimizer, run_step


register_faulty_loss(
    "activation_overwritten",
    "stale-weights",
    "sigmoid",
    lambda model: compute_mse(model(INPUTS).sigmoid().add_(1)),
)

register_faulty_loss(
    "list_of_layers",
    "unregistered",
    "`blocks`",
    lambda model: compute_mse(model(model.blocks[0](INPUTS))),
    blocks=[nn.Linear(3, 3)],
)
register_faulty_loss(
    "dict_of_parameters",
    "unregistered",
    "`gains`",
    lambda model: compute_mse(model(INPUTS) * model.gains["a"]),
    gains={"a": create_scalar(1.0)},
)
register_faulty_loss(
    "layer_created_in_forward",
    "unregistered",
    "nn.Linear(3, 3)",
    lambda model: compute_mse(model(nn.Linear(3, 3)(INPUTS))),
)
register_faulty_loss(
    "plain_tensor",
    "unregistered",
    "`gain`",
    lambda model: compute_mse(model(INPUTS) * model.gain),
    gain=torch.ones(1, requires_grad=True),
)


@register_fault("unregistered", "`helper")
def build_layer_in_a_plain_object():
    class Helper:
        def __init__(self):
            self.layer = nn.Linear(3, 3)

    return build_case(Network(helper=Helper()), lambda model: compute_mse(model(model.helper.layer(INPUTS))))


@register_fault("unregistered", "`tiled`")
def build_repeated_in_init():
    tiled = nn.Parameter(torch.ones(3)).unsqueeze(0).repeat(8, 1)
    return build_case(Network(tiled=tiled), lambda model: compute_mse(model(INPUTS * model.tiled)))


@register_fault("not-optimized", "head.weight", "replaced")
def build_head_replaced_after_the_optimizer():
    arguments = build_case(Network())
    arguments[0].head = nn.Linear(6, 1)
    return arguments


@register_fault("not-optimized", "head.weight")
def build_optimizer_of_another_copy():
    model = Network()
    return build_case(copy.deepcopy(model), optimizer=create_sgd(model))


@register_fault("not-optimized", "criterion.weight")
def build_criterion_with_parameters():
    criterion = nn.Linear(1, 1)
    return build_case(Network(), lambda model: compute_mse(criterion(model(INPUTS))))


@register_fault("not-optimized", "`gain`")
def build_parameter_rewrapped_each_step():
    def compute_loss(model):
        model.gain = nn.Parameter(model.gain.clamp(min=0))
        return compute_mse(model(INPUTS) * model.gain)

    return build_case(Network(gain=create_scalar(1.0)), compute_loss)


@register_fault("not-optimized", "head.weight", "did not step")
def build_second_optimizer_never_steps():
    model = Network()
    _, body_optimizer, run_step = build_case(model, optimizer=create_sgd(model.body))
    return model, [body_optimizer, create_sgd(model.head)], run_step


@register_fault("not-optimized", "cleared before")
def build_step_before_backward():
    model = Network()
    optimizer = create_sgd(model)

    def run_step():
        optimizer.zero_grad(set_to_none=False)
        optimizer.step()
        compute_mse(model(INPUTS)).backward()

    return model, optimizer, run_step


@register_fault("not-optimized", "learning rate")
def build_warm_up_never_advanced():
    arguments = build_case(Network())
    torch.optim.lr_scheduler.LambdaLR(arguments[1], lambda step_count: step_count / 100)
    return arguments


@register_fault("not-optimized", "`gain`", "bfloat16")
def build_update_below_precision():
    gain = nn.Parameter(torch.tensor(512.0, dtype=torch.bfloat16))
    return build_case(Network(gain=gain), lambda model: compute_mse(model(INPUTS) * model.gain / 512))


@register_fault("no-gradient", "never calls backward")
def build_missing_backward():
    model = Network()
    optimizer = create_sgd(model)
    return model, optimizer, lambda: (compute_mse(model(INPUTS)), optimizer.step())


@register_fault("no-gradient", "requires_grad=False")
def build_all_parameters_frozen():
    return build_case(Network().requires_grad_(False))


@register_fault("no-gradient", "body.0.weight", "no_grad")
def build_encoder_under_no_grad():
    return build_case(Network(), lambda model: compute_mse(model.head(torch.no_grad()(model.body)(INPUTS))))


@register_fault("no-gradient", "body.0.weight", "relu")
def build_dead_relu():
    model = Network()
    model.body[1] = nn.ReLU()
    nn.init.constant_(model.body[0].bias, -50)
    return build_case(model)


@register_fault("no-gradient", "down.weight", "up.weight")
def build_both_factors_start_at_zero():
    model = Network(down=nn.Linear(3, 2, bias=False), up=nn.Linear(2, 1, bias=False))
    nn.init.zeros_(model.down.weight)
    nn.init.zeros_(model.up.weight)
    return build_case(model, lambda model: compute_mse(model(INPUTS) + model.up(model.down(INPUTS))))


@register_fault("no-gradient", "`gain`")
def build_custom_backward_returns_none():
    class Scale(torch.autograd.Function):
        forward = staticmethod(lambda ctx, inputs, gain: inputs * gain)
        backward = staticmethod(lambda ctx, gradient: (gradient, None))

    return build_case(
        Network(gain=create_scalar(1.0)), lambda model: compute_mse(Scale.apply(model(INPUTS), model.gain))
    )


@register_fault("no-gradient", "hyper.weight")
def build_generated_weights_copied_through_data():
    def compute_loss(model):
        model.head.weight.data = model.hyper(INPUTS[:1])
        return compute_mse(model(INPUTS))

    return build_case(Network(hyper=nn.Linear(3, 6)), compute_loss)


@register_fault("no-gradient", "create_graph")
def build_gradient_penalty_without_create_graph():
    def compute_loss(model):
        inputs = INPUTS.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(model(inputs).sum(), inputs)
        return compute_mse(model(INPUTS)) + 10 * (gradient.norm(dim=1) - 1).square().mean()

    return build_case(Network(), compute_loss)


def compute_rotation_loss(model):
    cos = math.cos(model.angle)
    sin = math.sin(model.angle)
    return compute_mse(model(INPUTS @ torch.tensor([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])))


def compute_weight_penalty(model):
    return model.head.weight.square().sum()


for name, fragment, compute_loss in [
    (
        "loss_rewrapped",
        "head.weight",
        lambda model: torch.tensor(compute_mse(model(INPUTS)).item(), requires_grad=True),
    ),
    ("loss_detached", "head.weight", lambda model: compute_mse(model(INPUTS)).detach().requires_grad_()),
    ("hard_threshold", "`gt`", lambda model: compute_mse((model(INPUTS) > 0).float())),
    ("round_without_estimator", "round", lambda model: compute_mse(model.head(model.body(INPUTS).round()))),
    ("floor_division", "floordiv", lambda model: compute_mse(model(INPUTS) // 1)),
    (
        "through_numpy",
        "body.0",
        lambda model: compute_mse(model.head(torch.from_numpy(np.sin(model.body(INPUTS).detach().numpy())))),
    ),
    (
        "through_a_list",
        "body.0",
        lambda model: compute_mse(model.head(torch.Tensor(model.body(INPUTS).tolist()))),
    ),
    (
        "through_variable",
        "body.0",
        lambda model: compute_mse(model.head(torch.autograd.Variable(model.body(INPUTS)))),
    ),
    ("through_parameter", "body.0", lambda model: compute_mse(model.head(nn.Parameter(model.body(INPUTS))))),
    (
        "reentrant_checkpoint",
        "use_reentrant",
        lambda model: compute_mse(model.head(checkpoint(model.body, INPUTS, use_reentrant=True))),
    ),
    (
        "term_as_item",
        "head.weight",
        lambda model: compute_mse(model(INPUTS)) + 0.1 * compute_weight_penalty(model).item(),
    ),
    (
        "term_through_math",
        "head.weight",
        lambda model: compute_mse(model(INPUTS)) + math.log(float(compute_weight_penalty(model))),
    ),
    (
        "term_as_new_tensor",
        "head.weight",
        lambda model: (
            compute_mse(model(INPUTS))
            + torch.tensor([compute_weight_penalty(model), compute_weight_penalty(model)]).sum()
        ),
    ),
    (
        "term_on_rounded_output",
        "round",
        lambda model: compute_mse(model(INPUTS)) + (model(INPUTS).round() - TARGETS).abs().mean(),
    ),
    (
        "term_per_row",
        "`gt`",
        lambda model: ((model(INPUTS) - TARGETS) ** 2 + (model(INPUTS) > TARGETS).float()).mean(),
    ),
    (
        "term_in_a_stack",
        "detach",
        lambda model: torch.stack([compute_mse(model(INPUTS)), compute_weight_penalty(model).detach()]).sum(),
    ),
    (
        "term_on_state_dict",
        "head.weight",
        lambda model: compute_mse(model(INPUTS)) + model.state_dict()["head.weight"].norm(),
    ),
    (
        "detached_clip_sum",
        "head.weight",
        lambda model: compute_mse(model(INPUTS)) + (sum(model(INPUTS).detach()) - 3).square().sum(),
    ),
]:
    register_faulty_loss(name, "no-gradient", fragment, compute_loss)

for name, compute_loss in [
    ("rotation_through_math", compute_rotation_loss),
    ("factor_as_float", lambda model: compute_mse(model(INPUTS) * math.exp(model.angle.item()))),
    ("threshold_in_a_comparison", lambda model: compute_mse(model(INPUTS) * (model.angle < TARGETS))),
    ("slope_as_an_argument", lambda model: compute_mse(F.leaky_relu(model(INPUTS), model.angle.item()))),
    ("cast_to_integer", lambda model: compute_mse(model(INPUTS) + model.angle.long())),
    ("outside_its_clamp", lambda model: compute_mse(model(INPUTS) * model.angle.clamp(min=1))),
    ("softmax_over_one_entry", lambda model: compute_mse(model(INPUTS) * (model.angle * TARGETS).softmax(1))),
]:
    register_faulty_loss(name, "no-gradient", "`angle`", compute_loss, angle=create_scalar(0.3))

register_faulty_loss(
    "router_by_argmax",
    "no-gradient",
    "router",
    lambda model: compute_mse(model(INPUTS).gather(1, model.router(INPUTS).argmax(1, True))),
    2,
    router=nn.Linear(3, 2),
)


@register_fault("no-gradient", "head.weight", "autograd.grad")
def build_gradients_computed_and_dropped():
    model = Network()
    optimizer = create_sgd(model)
    return (
        model,
        optimizer,
        lambda: (torch.autograd.grad(compute_mse(model(INPUTS)), model.parameters()), optimizer.step()),
    )


@register_fault("not-optimized", "head.weight", "overwritten")
def build_initialized_in_forward():
    return build_case(
        Network(), lambda model: (nn.init.constant_(model.head.weight, 0.1), compute_mse(model(INPUTS)))[1]
    )


@register_fault("stale-graph", "`running`", "memory")
def build_running_total_for_logging():
    running = 0

    def compute_loss(model):
        nonlocal running
        value = compute_mse(model(INPUTS))
        running += value
        return value

    return build_case(Network(), compute_loss)


@register_fault("stale-weights", "weight")
def build_checkpoint_rerun_after_the_update():
    model = Network()
    optimizer = create_sgd(model, fused=True)

    def run_step():
        output = checkpoint(model, INPUTS, use_reentrant=False)
        run_update(optimizer, compute_mse(output), retain_graph=True)
        run_update(optimizer, output.sum() ** 2)

    return model, optimizer, run_step


@register_fault("no-gradient", "`width`", "`int`")
def build_parameter_used_as_a_size():
    class Crop(Network):
        def forward(self, inputs):
            return super().forward(inputs)[: int(self.width)]

    return build_case(Crop(width=create_scalar(4.2)), lambda model: model(INPUTS).square().mean())


@register_fault("not-optimized", "`log_scale`")
def build_scalar_tensor_not_in_optimizer():
    log_scale = torch.zeros(1, requires_grad=True)
    return build_case(Network(), lambda model: compute_mse(model(INPUTS) * log_scale.exp()))


@register_fault("stale-weights", "`codebook`", "`mul`")
def build_buffer_changed_through_data():
    def compute_loss(model):
        output = model(INPUTS) @ model.codebook
        model.codebook.data.mul_(0.9)
        return output.square().mean()

    return build_case(Network(3, codebook=nn.Buffer(torch.randn(3, 3))), compute_loss)


@register_fault("non-finite", "`sqrt`")
def build_nan_inside_a_loop():
    model = Network()
    level = hl.Level(
        "clip", lambda prediction, target: (0 * F.mse_loss(prediction, target)).sqrt(), aggregate="sum"
    )
    loop = hl.Loop(
        model, create_sgd(model), [hl.Level("frame", F.mse_loss), level], "snapshot", memory_budget=1
    )
    batch = hl.Clips(INPUTS.view(2, 4, 3), {"frame": TARGETS.view(2, 4, 1), "clip": TARGETS[:2]})
    return model, loop.optimizers, lambda: loop.step(batch)


def compute_angle_loss(logits):
    return F.cross_entropy(logits, CLASSES) + (logits / logits.detach()).clamp(-1, 1).acos().mean()


def compute_naive_entropy(model):
    probabilities = (model(INPUTS) * 1e3).softmax(1)
    return (probabilities * probabilities.log()).sum()


TARGETS_WITH_NAN = TARGETS.index_fill(0, torch.tensor([2]), math.nan)
ROW_MASK = torch.zeros(8, 3, dtype=torch.bool).index_fill(0, torch.tensor([1]), True)

for name, fragment, compute_loss in [
    ("log_of_softmax", "`log`", lambda model: F.nll_loss((model(INPUTS) * 1e3).softmax(1).log(), CLASSES)),
    ("entropy_of_zeros", "`log`", compute_naive_entropy),
    (
        "pairwise_distances",
        "`sqrt`",
        lambda model: (model(INPUTS)[:, None] - model(INPUTS)).square().sum(2).sqrt().mean(),
    ),
    ("angle_with_itself", "`acos`", lambda model: compute_angle_loss(model(INPUTS))),
    ("fractional_power", "`pow`", lambda model: (model(INPUTS) ** 0.5).mean()),
    (
        "sqrt_before_where",
        "`sqrt`",
        lambda model: torch.where(model(INPUTS) > 0, model(INPUTS).sqrt(), 0).mean(),
    ),
    (
        "division_before_where",
        "`div`",
        lambda model: torch.where(ROW_MASK, 0, model(INPUTS) / ~ROW_MASK).mean(),
    ),
    (
        "fully_masked_row",
        "softmax",
        lambda model: model(INPUTS).masked_fill(ROW_MASK, -math.inf).softmax(1)[:, 0].mean(),
    ),
    (
        "mean_of_empty_selection",
        "`mean`",
        lambda model: model(INPUTS).sum() + model(INPUTS)[CLASSES > 5].mean(),
    ),
    ("std_of_one_row", "`std`", lambda model: model(INPUTS[:1]).std(0).sum()),
    ("naive_softplus", "`exp`", lambda model: (1 + (model(INPUTS) * 1e3).exp()).log().mean()),
    (
        "nan_scale",
        "`sqrt`",
        lambda model: torch.distributions.Normal(0, model(INPUTS).sqrt()).entropy().sum(),
    ),
    ("nan_labels", "TARGETS_WITH_NAN", lambda model: (model(INPUTS) - TARGETS_WITH_NAN).square().nanmean()),
]:
    register_faulty_loss(name, "non-finite", fragment, compute_loss, 3)


@register_fault("non-finite", "Adam.step", "float16")
def build_adam_in_half_precision():
    model = Network().half()
    return build_case(
        model, lambda model: model(INPUTS.half()).float().mean() * 1e-3, torch.optim.Adam(model.parameters())
    )


@register_fault("non-finite", "learning rate")
def build_divergence():
    model = nn.Linear(3, 1)
    return build_case(model, optimizer=create_sgd(model, lr=1e9))


@register_fault("non-finite", "`sqrt`")
def build_nan_always_skipped_by_scaler():
    model = Network()
    scaler = torch.amp.GradScaler("cpu")
    optimizer = create_sgd(model)

    def run_step():
        optimizer.zero_grad()
        scaler.scale((0 * compute_mse(model(INPUTS))).sqrt()).backward()
        scaler.step(optimizer)
        scaler.update()

    return model, optimizer, run_step


@register_fault("non-finite", "`sqrt`")
def build_nan_in_anomaly_mode():
    model, optimizer, run_inner_step = build_case(
        Network(), lambda model: (0 * compute_mse(model(INPUTS))).sqrt()
    )

    def run_step():
        with torch.autograd.set_detect_anomaly(True):
            run_inner_step()

    return model, optimizer, run_step


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_gain = create_scalar(0.0)

    def forward(self, inputs):
        return inputs * math.exp(self.log_gain.item())


register_faulty_loss(
    "number_that_equals_a_literal",
    "no-gradient",
    "log_gain",
    lambda model: compute_mse(model.gain(model(INPUTS))),
    gain=Gain(),
)
register_faulty_loss(
    "no_derivative",
    "no-gradient",
    "`heaviside`",
    lambda model: compute_mse(model(INPUTS).heaviside(torch.zeros(1))),
)
register_faulty_loss(
    "inference_tensor",
    "no-gradient",
    "body",
    lambda model: compute_mse(model.head(torch.inference_mode()(model.body)(INPUTS))),
)
register_faulty_loss(
    "detached_term_in_weighted_sum",
    "no-gradient",
    "`detach`",
    lambda model: (
        torch.cat([compute_mse(model(INPUTS))[None], model(INPUTS).detach().std(0)])
        @ torch.tensor([1.0, 0.3])
    ),
)


@register_fault("not-optimized", "`other.weight`", "cleared")
def build_zero_grad_between_two_losses():
    model, optimizer, run_second_step = build_case(Network(other=nn.Linear(3, 1)))

    def run_step():
        compute_mse(model.other(INPUTS)).backward()
        run_second_step()

    return model, optimizer, run_step


def build_uncleared_case(clear_gradients=lambda model: None, batch_count=1, step_interval=1, **options):
    model = Network()
    counter = itertools.count(1)
    optimizer = torch.optim.Adam(model.parameters(), **options)

    def run_step():
        clear_gradients(model)
        for _ in range(batch_count):
            compute_mse(model(INPUTS)).backward()
            if next(counter) % step_interval == 0:
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()

    return model, optimizer, run_step


for name, build in {
    "never_cleared": build_uncleared_case,
    "never_cleared_fused": partial(build_uncleared_case, fused=True),
    "never_cleared_while_accumulating": partial(build_uncleared_case, step_interval=4),
    "only_the_body_is_cleared": partial(build_uncleared_case, lambda model: model.body.zero_grad()),
    "cleared_once_per_epoch": partial(
        build_uncleared_case, lambda model: model.zero_grad(False), batch_count=3
    ),
}.items():
    FAULTY_CASES[name] = build, "stale-gradient", ["head.weight", "zero_grad"]


def build_adversarial_case(order):
    model = nn.ModuleDict({"generator": nn.Linear(3, 3), "critic": Network()})
    optimizers = [create_sgd(model.generator), create_sgd(model.critic)]

    def backward_generator():
        (-model.critic(model.generator(INPUTS)).mean()).backward()

    def backward_critic():
        (model.critic(model.generator(INPUTS).detach()) - model.critic(INPUTS)).mean().backward()

    def run_step():
        for index in order:
            (backward_generator, backward_critic)[index]()
            optimizers[index].step()
            optimizers[index].zero_grad()

    return model, optimizers, run_step


for order in (0, 1), (1, 0):
    FAULTY_CASES[f"critic_keeps_the_generators_gradient_{order[0]}"] = (
        partial(build_adversarial_case, order),
        "stale-gradient",
        ["critic.head.weight", "both losses"],
    )


def renormalize_top_score(scores):
    top_score = scores.softmax(1).max(1, keepdim=True).values
    return top_score / top_score.sum(1, keepdim=True).clamp_min(1e-9)


for name, compute_loss in {
    "best_score_renormalized": lambda model: compute_mse(
        model(INPUTS) * renormalize_top_score(model.extra(INPUTS))
    ),
    "attention_summed_over_softmax_axis": lambda model: compute_mse(
        model(INPUTS) * model.extra(INPUTS).softmax(1).sum(1, True)
    ),
    "mean_of_a_layer_norm": lambda model: compute_mse(
        model(INPUTS) + F.layer_norm(model.extra(INPUTS), [3]).mean(1, True)
    ),
    "length_of_a_unit_vector": lambda model: compute_mse(
        model(INPUTS) * F.normalize(model.extra(INPUTS)).norm(dim=1, keepdim=True)
    ),
    "condition_added_before_a_softmax": lambda model: compute_mse(
        (model(INPUTS).T + model.extra(INPUTS).sum(1, True)).softmax(1) @ TARGETS
    ),
    "added_and_subtracted": lambda model: compute_mse(
        (model(INPUTS) + model.extra(INPUTS) - model.extra(INPUTS))[:, :1]
    ),
}.items():
    register_faulty_loss(name, "no-gradient", "`extra.weight`", compute_loss, extra=nn.Linear(3, 3))

for name, compute_loss in {
    "temperature_before_normalizing": lambda model: F.cross_entropy(
        F.normalize(model(INPUTS) / model.scale), CLASSES
    ),
    "one_offset_for_all_logits": lambda model: F.cross_entropy(model(INPUTS) + model.scale, CLASSES),
    "scale_divided_by_itself": lambda model: F.cross_entropy(
        model(INPUTS) * (model.scale / model.scale.sum()), CLASSES
    ),
}.items():
    register_faulty_loss(name, "no-gradient", "`scale`", compute_loss, 3, scale=create_scalar(0.7))

for name, compute_loss in {
    "loss_is_a_mean_of_probabilities": lambda model: model(INPUTS).softmax(1).mean(),
    "cross_entropy_of_one_logit": lambda model: F.cross_entropy(model(INPUTS)[:, :1], CLASSES * 0),
    "target_is_the_prediction": lambda model: F.mse_loss(model(INPUTS), model(INPUTS).detach()),
}.items():
    register_faulty_loss(name, "no-gradient", "head.weight", compute_loss, 3)

for name, compute_term in {
    "anchor_shares_memory": lambda model: sum(
        (weight - weight.detach()).abs().sum() for weight in model.parameters()
    ),
    "anchor_copied_in_each_step": lambda model: torch.dist(
        model.head.weight, model.head.weight.detach().clone()
    ),
    "consistency_with_the_same_view": lambda model: F.smooth_l1_loss(model.body(INPUTS), model.body(INPUTS)),
    "distilled_from_itself": lambda model: F.kl_div(
        model(INPUTS).log_softmax(1), model(INPUTS).detach().softmax(1), reduction="batchmean"
    ),
    "similarity_with_itself": lambda model: 1 - F.cosine_similarity(model(INPUTS), model(INPUTS)).mean(),
    "sparsity_of_a_softmax": lambda model: model(INPUTS).softmax(1).abs().sum(),
    "penalty_on_normalized_features": lambda model: F.normalize(model.body(INPUTS)).square().sum(),
    "mean_of_centered_outputs": lambda model: (model(INPUTS) - model(INPUTS).mean(0)).mean(),
    "entropy_over_the_wrong_axis": lambda model: model(INPUTS)[None].log_softmax(0).mean(),
}.items():
    register_faulty_loss(
        name,
        "no-gradient",
        "A term",
        lambda model, compute_term=compute_term: (
            F.cross_entropy(model(INPUTS), CLASSES) + 0.1 * compute_term(model)
        ),
        3,
    )


@register_fault("no-gradient", "A term", "head.weight")
def build_anchors_from_a_state_dict():
    model = Network()
    anchors = model.state_dict()

    def compute_loss(model):
        distances = [F.mse_loss(weight, anchors[name]) for name, weight in model.named_parameters()]
        return torch.stack([compute_mse(model(INPUTS)), *distances]).sum()

    return build_case(model, compute_loss)


@register_fault("no-gradient", "`extra.weight`")
def build_renormalized_in_bfloat16():
    def compute_loss(model):
        with torch.autocast("cpu"):
            return compute_mse((model(INPUTS) * renormalize_top_score(model.extra(INPUTS))).float())

    return build_case(Network(extra=nn.Linear(3, 3)), compute_loss)


def compute_ctc_loss(model, **options):
    return F.ctc_loss(model(INPUTS[:3]).log_softmax(1), torch.tensor([1, 1, 2]), (3,), (3,), **options)


for name, kind, fragment, compute_loss in [
    ("transcript_too_long", "non-finite", "no alignment", compute_ctc_loss),
    ("every_transcript_dropped", "no-gradient", "too long", partial(compute_ctc_loss, zero_infinity=True)),
    (
        "svd_of_low_rank",
        "non-finite",
        "singular values",
        lambda model: torch.linalg.svd(model(INPUTS)[:3] * 0).U[0, 1],
    ),
    (
        "old_svd",
        "non-finite",
        "singular values",
        lambda model: (0 * model(INPUTS)[:3] + torch.eye(3)).svd().V.sum(),
    ),
    (
        "eigh",
        "non-finite",
        "eigenvalues",
        lambda model: torch.linalg.eigh(0 * model(INPUTS)[:3]).eigenvectors.sum(),
    ),
    ("svd_of_nan", "non-finite", "`log`", lambda model: torch.linalg.svdvals(model(INPUTS).log()).sum()),
]:
    register_faulty_loss(name, kind, fragment, compute_loss, 3)

for name, fragment, compute_loss in [
    (
        "mixture_weights_summed",
        "`mix`",
        lambda model: compute_mse(model(INPUTS) * model.mix.softmax(0).sum()),
    ),
    (
        "sparsity_of_mixture_weights",
        "A term",
        lambda model: compute_mse(model(INPUTS * model.mix)) + model.mix.softmax(0).abs().sum(),
    ),
]:
    register_faulty_loss(
        name, "no-gradient", fragment, compute_loss, mix=nn.Parameter(torch.tensor([0.3, 0.5, 1.1]))
    )
