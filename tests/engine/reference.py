"""The reference implementation of a step, as plain loops. It shares no code with the engine.

Earlier weights are deep copies of the model, and every window is evaluated from scratch.
"""

import copy

import torch


def train(problem, policy):
    """Train `problem` in place, and return the reported losses of each batch."""
    model = problem.model
    spans = sorted(
        {level.span for level in problem.levels}, key=lambda span: float("inf") if span == "clip" else span
    )
    timescales = [(span, [level for level in problem.levels if level.span == span]) for span in spans]
    if policy == "joint":
        timescales = [("clip", problem.levels)]
    if isinstance(problem.optimizer, torch.optim.Optimizer):
        optimizers = [problem.optimizer for _ in timescales]
    else:
        optimizers = [problem.optimizer(problem.named_parameters()) for _ in timescales]
    create_scheduler = problem.options.get("scheduler")
    schedulers = [*map(create_scheduler, dict.fromkeys(optimizers))] if create_scheduler else []
    decay = problem.options.get("ema")
    problem.teacher = None if decay is None else copy.deepcopy(model).eval()

    reports = []
    for batches_done, batch in enumerate(problem.batches):
        reports.append(
            _train_batch(
                problem, policy, _prepare_batch(problem, batch), timescales, optimizers, batches_done
            )
        )
        if decay is not None:
            for average, parameter in zip(problem.teacher.parameters(), model.parameters(), strict=True):
                average.data = decay * average.data + (1 - decay) * parameter.data
        for scheduler in schedulers:
            scheduler.optimizer._opt_called = True
            scheduler.step()
    return reports


def _train_batch(problem, policy, batch, timescales, optimizers, batches_done):
    """Take the steps of `batch`, and return the mean loss of each labelled level."""
    model = problem.model
    length = max((t + 1 for t in range(batch.mask.shape[1]) if batch.mask[:, t].any()), default=0)
    frame_models = []  # The model on reaching each frame.
    states = [None]  # The input state at each frame.
    weighted_losses = {
        level.name: [] for level in problem.levels
    }  # (loss, weight of its rows) for each step.
    for t in range(length):
        frame_models.append(copy.deepcopy(model))
        if problem.options.get("temporal"):
            with torch.no_grad():
                states.append(_call_temporal_model(model, batch, t, states[-1])[1])
        for (span, levels), optimizer in zip(timescales, optimizers, strict=True):
            if t < length - 1 and (span == "clip" or (t + 1) % span):
                continue
            frames = range(0 if span == "clip" else t // span * span, t + 1)
            models = [frame_models[frame] if policy == "snapshot" else model for frame in frames]
            outputs = _compute_outputs(problem, batch, frames, models, states)
            weights = [_get_level_weight(level, batches_done) for level in levels]
            objectives = []
            for level, weight in zip(levels, weights, strict=True):
                loss, total_weight, row_count = _compute_loss(level, batch, frames, outputs)
                if not total_weight:
                    continue
                weighted_losses[level.name].append((loss.item(), total_weight))
                all_weights = [
                    _get_row_weight(level, row[2]) for row in _get_labelled_rows(level, batch, range(length))
                ]
                loss = total_weight / (row_count * sum(all_weights) / len(all_weights)) * loss
                if level.weight == "learned":
                    loss = torch.exp(-level.log_variance) * loss + level.log_variance
                if weight:
                    objectives.append(weight * loss)
            if objectives:
                rate_factor = 1 if optimizer is problem.optimizer else max(weights)
                _step_optimizer(problem, objectives, models, optimizer, rate_factor)
    return {
        name: sum(loss * weight for loss, weight in pairs) / sum(weight for _, weight in pairs)
        for name, pairs in weighted_losses.items()
        if pairs
    }


def _get_level_weight(level, batches_done):
    if level.weight == "learned":
        return 1
    return level.weight(batches_done) if callable(level.weight) else level.weight


def _prepare_batch(problem, batch):
    """Return an augmented copy of `batch` that has targets for every level."""
    batch = copy.deepcopy(batch)
    clip_count, length = batch.mask.shape
    for level in problem.levels:
        if level.target == "batch":
            continue
        size = 1 if level.aggregate is None else level.span
        shape = (clip_count, -(-length // size))
        batch.targets[level.name] = batch.frames.new_zeros(*shape, 2)
        batch.labelled[level.name] = torch.ones(shape, dtype=torch.bool)
        if level.target == "teacher":
            with torch.no_grad():
                outputs = _compute_outputs(problem, batch, range(length), [problem.teacher] * length, [None])
                for clip, real_frames, _ in _get_labelled_rows(level, batch, range(length)):
                    prediction = _predict_row(level, [outputs[clip, t] for t in real_frames])
                    batch.targets[level.name][clip, real_frames[0] // size] = prediction[0]
    return problem.options["augment"](batch) if problem.options.get("augment") else batch


def _predict_row(level, outputs):
    is_key = isinstance(level.readout, str)
    values = torch.cat([output[level.readout] if is_key else level.readout(output) for output in outputs])[
        None
    ]
    mask = torch.ones(values.shape[:2], dtype=torch.bool, device=values.device)
    return values[:, 0] if level.aggregate is None else level.aggregate(values, mask)


def _call_temporal_model(model, batch, t, state):
    mask = batch.mask[:, t : t + 1]
    return model(torch.where(mask[..., None], batch.frames[:, t : t + 1], 0), mask, state)


def _compute_outputs(problem, batch, frames, models, states):
    """Return the output of each real frame, as a batch of one, by `(clip, frame)`."""
    outputs = {}
    state = states[frames[0]] if problem.options.get("temporal") else None
    for t, model in zip(frames, models, strict=True):
        clips = batch.mask[:, t].nonzero()[:, 0].tolist()
        if problem.options.get("temporal"):
            frame_outputs, state = _call_temporal_model(model, batch, t, state)
            outputs |= {
                (clip, t): {key: value[clip] for key, value in frame_outputs.items()} for clip in clips
            }
        else:
            outputs |= {(clip, t): model(batch.frames[clip, t][None]) for clip in clips}
    return outputs


def _get_labelled_rows(level, batch, frames):
    """Return `(clip, real frames, target)` for each labelled row of `level` in `frames`."""
    if level.name not in batch.targets:
        return []
    is_per_clip = level.aggregate is not None and level.span == "clip"
    size = 1 if level.aggregate is None else batch.mask.shape[1] if is_per_clip else level.span
    rows = []
    for clip in range(len(batch.mask)):
        for start in frames[::size]:
            index = clip if is_per_clip else (clip, start // size)
            target = batch.targets[level.name][index]
            real_frames = [t for t in range(start, start + size) if t in frames and batch.mask[clip, t]]
            is_missing = target.isnan().all() or (target == -100).all()
            if batch.labelled[level.name][index] and real_frames and not is_missing:
                rows.append((clip, real_frames, target))
    return rows


def _get_row_weight(level, target):
    """Return the contribution of the row with `target` to the denominator of the loss."""
    if hasattr(level.loss, "class_weights"):
        return level.loss.class_weights[int(target)]
    return int((~target.isnan()).sum()) if hasattr(level.loss, "masks_nan") else 1


def _compute_loss(level, batch, frames, outputs):
    """Return the loss on the labelled rows in `frames`, their total weight, and their number."""
    rows = _get_labelled_rows(level, batch, frames)
    total_weight = sum(_get_row_weight(level, target) for _, _, target in rows)
    if not total_weight:
        return None, 0, len(rows)
    prediction = torch.cat(
        [_predict_row(level, [outputs[clip, t] for t in real_frames]) for clip, real_frames, _ in rows]
    )
    targets = [] if level.target == "none" else [torch.stack([target for _, _, target in rows])]
    return level.loss(prediction, *targets), total_weight, len(rows)


def _compute_gradient(problem, loss, models):
    """Set and return the gradient of each parameter, summed over its copies in `models`, or None."""
    parameters = [parameter for _, parameter in problem.named_parameters()]
    model_copies = [model for model in dict.fromkeys(models) if model is not problem.model]
    for parameter in [
        *parameters,
        *(parameter for model in model_copies for parameter in model.parameters()),
    ]:
        parameter.grad = None
    loss.backward(retain_graph=True)
    for model in model_copies:
        for parameter, copied in zip(problem.model.parameters(), model.parameters(), strict=True):
            if copied.grad is not None:
                parameter.grad = (
                    copied.grad.clone() if parameter.grad is None else parameter.grad + copied.grad
                )
    return [parameter.grad for parameter in parameters]


def _step_optimizer(problem, losses, models, optimizer, rate_factor):
    parameters = [parameter for _, parameter in problem.named_parameters()]
    combine = problem.options.get("combine")
    if combine and len(losses) > 1:
        gradients = [_compute_gradient(problem, loss, models) for loss in losses]
        jacobian_rows = []
        for gradient in gradients:
            grads = [
                torch.zeros_like(p) if grad is None else grad
                for p, grad in zip(parameters, gradient, strict=True)
            ]
            jacobian_rows.append(torch.cat([grad.flatten() for grad in grads]))
        combined = (combine(torch.stack(jacobian_rows)) / rate_factor).split([p.numel() for p in parameters])
        for parameter, values, *level_grads in zip(parameters, combined, *gradients, strict=True):
            parameter.grad = (
                values.view_as(parameter) if any(grad is not None for grad in level_grads) else None
            )
    else:
        _compute_gradient(problem, sum(losses) / rate_factor, models)
    if problem.options.get("max_grad_norm"):
        torch.nn.utils.clip_grad_norm_(parameters, problem.options["max_grad_norm"])
    learning_rates = [group["lr"] for group in optimizer.param_groups]
    for group in optimizer.param_groups:
        group["lr"] *= rate_factor
        group["fused"] = False
    optimizer.step()
    for group, learning_rate in zip(optimizer.param_groups, learning_rates, strict=True):
        group["lr"] = learning_rate
    optimizer.zero_grad()
