import copy

import pytest
import torch
import torch.distributed as dist

from fastowl import nn, ops


def test_modules_equal_their_ops():
    a, b, prototypes = torch.randn(3, 6, 5, generator=torch.Generator().manual_seed(0))
    labels = torch.tensor([0, 0, 1, 1, 2, 2])
    unreduced, head = {"reduction": "none"}, nn.CosineHead(5, 3, 0.3)
    for actual, expected in [
        (nn.InfoNCE(0.3, **unreduced)(a, b), ops.info_nce(a, b, 0.3, **unreduced)),
        (nn.InfoNCE()(a, b), ops.info_nce(a, b)),
        (nn.SupCon(0.3)(a, labels), ops.supcon(a, labels, 0.3)),
        (nn.AlignmentLoss(0.3, False)(a, b), ops.alignment_loss(a, b, 0.3, False)),
        (
            nn.CosineCrossEntropy(0.3)(a, prototypes, labels),
            ops.cosine_cross_entropy(a, prototypes, labels, 0.3),
        ),
        (
            nn.SelfDistillation(0.3, 0.2)(a, b, prototypes),
            ops.self_distillation(a, b, prototypes, 0.3, 0.2),
        ),
        (nn.InfoNCE(0.3)(a, b, prototypes), ops.info_nce(a, b, 0.3, prototypes)),
        (nn.SigmoidLoss(0.3, -2.0)(a, b), ops.sigmoid_loss(a, b, 0.3, -2.0)),
        (nn.Sinkhorn(0.3, 2)(a, b), ops.sinkhorn(a, b, 0.3, 2)),
        (
            nn.PrototypeDistillation(0.3, 0.2)(a, prototypes, b, a),
            ops.prototype_distillation(a, prototypes, b, a, 0.3, 0.2),
        ),
        (
            head.loss(a, labels, 0.1, 0.2, 0.4),
            ops.cosine_cross_entropy(a, head.prototypes, labels, 0.3, 0.1, 0.2, 0.4),
        ),
        (nn.FeatureDistillation(**unreduced)(a, b), ops.feature_distillation(a, b, **unreduced)),
    ]:
        torch.testing.assert_close(actual, expected)


def test_parameter_temperature_receives_gradient():
    loss = nn.InfoNCE(torch.nn.Parameter(torch.tensor(0.2)))
    loss(torch.randn(4, 3), torch.randn(4, 3)).backward()
    (temperature,) = loss.parameters()
    assert temperature.grad != 0


def test_moco_queue_keeps_the_latest_finite_keys():
    loss, keys = nn.MoCoLoss(8, queue_size=5, reduction="none"), torch.eye(8)

    def get_queued_indices():
        return sorted(loss.queue.argmax(1).tolist())

    for batch in keys.split(3):
        loss(batch.clone().requires_grad_(), 2 * batch).sum().backward()
    assert get_queued_indices() == [3, 4, 5, 6, 7]
    loss(keys, keys.flip(0))
    assert get_queued_indices() == [0, 1, 2, 3, 4]
    expected = loss.queue.clone()
    assert loss(keys, keys / 0).isnan().all()
    loss.eval()(keys, keys)
    assert torch.equal(loss.queue, expected)


def test_moco_queue_compiles_and_resumes_from_its_state_dict():
    loss, resumed_loss = nn.MoCoLoss(4, queue_size=5), nn.MoCoLoss(4, queue_size=5)
    batches = torch.randn(3, 2, 3, 4, generator=torch.Generator().manual_seed(0))
    loss(*batches[0])
    resumed_loss.load_state_dict(loss.state_dict())
    compiled_loss = torch.compile(resumed_loss, fullgraph=True, backend="aot_eager")
    for batch in batches:
        torch.testing.assert_close(compiled_loss(*batch), loss(*batch))


def run_training_step(head, optimizer):
    optimizer.zero_grad()
    # The gradients of the first three prototypes do not depend on the class count.
    head(torch.eye(5))[:, :3].square().sum().backward()
    optimizer.step()


@pytest.mark.parametrize(
    "create_optimizer",
    [
        lambda parameters: torch.optim.SGD(parameters, 0.01, momentum=0.9),
        lambda parameters: torch.optim.Adam(parameters, 0.05),
    ],
)
def test_expand_preserves_prototypes_and_optimizer_state(create_optimizer):
    expanded_head, control_head = nn.CosineHead(5, 3), nn.CosineHead(5, 3)
    control_head.load_state_dict(expanded_head.state_dict())
    optimizers = (
        create_optimizer(expanded_head.parameters()),
        create_optimizer(control_head.parameters()),
    )
    for step_index in range(4):
        if step_index == 2:
            expanded_head.expand(torch.ones(2, 5), optimizers[0])
        run_training_step(expanded_head, optimizers[0])
        run_training_step(control_head, optimizers[1])
    torch.testing.assert_close(expanded_head.prototypes[:3], control_head.prototypes)
    expanded_head.loss(torch.eye(5), torch.arange(5)).backward()
    optimizers[0].step()
    assert (expanded_head.prototypes[3:] != 1).any()


def test_load_state_dict_resizes_head():
    expanded_head = nn.CosineHead(5)
    optimizer = torch.optim.Adam(expanded_head.parameters())
    expanded_head.expand(7, optimizer)
    run_training_step(expanded_head, optimizer)
    loaded_model = torch.nn.Sequential(nn.CosineHead(5, 3))
    loaded_optimizer = torch.optim.Adam(loaded_model.parameters())
    loaded_model(torch.eye(5)).sum().backward()
    loaded_model.load_state_dict(torch.nn.Sequential(expanded_head).state_dict())
    loaded_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    run_training_step(expanded_head, optimizer)
    run_training_step(loaded_model[0], loaded_optimizer)
    torch.testing.assert_close(loaded_model[0].prototypes, expanded_head.prototypes)


def test_invalid_expand_leaves_head_unchanged():
    head = nn.CosineHead(5, 3)
    with pytest.raises(ValueError, match="shape"):
        head.expand(torch.ones(2, 4))
    with pytest.raises(ValueError, match="does not train"):
        head.expand(1, torch.optim.SGD(nn.CosineHead(5, 3).parameters()))
    assert head.classes == 3


# SparseAdam accepts only sparse gradients.
OPTIMIZER_CLASSES = [
    value
    for name, value in sorted(vars(torch.optim).items())
    if isinstance(value, type) and name not in ("Optimizer", "SparseAdam")
]


def run_closure_steps(head, optimizer):
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(32, head.in_features, generator=generator)

    def compute_loss():
        optimizer.zero_grad()
        loss = (head(features) - 1).square().mean()
        loss.backward()
        return loss

    for _ in range(3):
        optimizer.step(compute_loss)


@pytest.mark.parametrize("optimizer_class", OPTIMIZER_CLASSES)
@pytest.mark.parametrize("class_count", [0, 1, 5])
def test_every_row_trains_after_expand(optimizer_class, class_count):
    head = nn.CosineHead(5)
    head.expand(torch.eye(5)[:class_count])
    optimizer = optimizer_class(head.parameters(), lr=0.01)
    if class_count:
        run_closure_steps(head, optimizer)
    head.expand(-torch.eye(5)[:2], optimizer)
    initial_prototypes = head.prototypes.detach().clone()
    run_closure_steps(head, optimizer)
    distances = (head.prototypes - initial_prototypes).norm(dim=1)
    assert ((distances > 1e-5) & (distances < 3)).all(), distances


def test_new_rows_get_the_initial_optimizer_state():
    new_rows = torch.full((2, 5), 0.25)
    for optimizer_class, options, name in [
        (torch.optim.Rprop, {"lr": 0.25}, "step_size"),
        (torch.optim.Adagrad, {"initial_accumulator_value": 0.25}, "sum"),
        (torch.optim.ASGD, {"t0": 0}, "ax"),
    ]:
        head = nn.CosineHead(5, 3)
        optimizer = optimizer_class(head.parameters(), **options)
        run_training_step(head, optimizer)
        expected = torch.cat([optimizer.state[head.prototypes][name], new_rows])
        head.expand(new_rows, optimizer)
        assert torch.equal(optimizer.state[head.prototypes][name], expected)


@pytest.mark.parametrize("has_bias", [False, True])
def test_alignment_loss_accepts_the_calls_of_clip_loss(has_bias):
    open_clip = pytest.importorskip("open_clip")
    features = torch.randn(2, 6, 5, generator=torch.Generator().manual_seed(0))
    images, texts = torch.nn.functional.normalize(features, dim=2)
    parameters = {"logit_scale": torch.tensor(9.0, requires_grad=True)}
    if has_bias:
        parameters["logit_bias"] = torch.tensor(-3.0, requires_grad=True)

    def compute_results(module):
        outputs = module(image_features=images, text_features=texts, **parameters, output_dict=True)
        gradients = torch.autograd.grad(sum(outputs.values()), list(parameters.values()))
        return outputs, gradients, module(images, texts, *parameters.values())

    expected = compute_results(open_clip.ClipLoss())
    torch.testing.assert_close(compute_results(nn.AlignmentLoss()), expected)


def test_sigmoid_loss_accepts_the_call_of_siglip_loss():
    baseline = pytest.importorskip("open_clip.loss").SigLipLoss()
    arguments = {
        "image_features": torch.eye(3),
        "text_features": torch.eye(3).flip(0),
        "logit_scale": torch.tensor(9.0),
        "logit_bias": torch.tensor(-3.0),
        "output_dict": True,
    }
    torch.testing.assert_close(nn.SigmoidLoss()(**arguments), baseline(**arguments))


def test_alignment_loss_requires_each_input_once():
    x = torch.eye(3)
    assert nn.AlignmentLoss()(a=x, b=x) == ops.alignment_loss(x, x)
    with pytest.raises(TypeError, match="a and image_features, got 2"):
        nn.AlignmentLoss()(x, x, image_features=x)
    with pytest.raises(TypeError, match="b and text_features, got 0"):
        nn.AlignmentLoss()(x)


def test_deepcopy_shares_the_group_and_copies_parameters():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        names = [name for name in nn.__all__ if name not in ("CosineHead", "MoCoLoss")]
        model = torch.nn.ModuleList(getattr(nn, name)(group=dist.group.WORLD) for name in names)
        model.scale = model[0].temperature = torch.nn.Parameter(torch.tensor(0.2))
        model_copy = copy.deepcopy(model)
        assert all(module.group is dist.group.WORLD for module in model_copy)
        assert model_copy[0].temperature is model_copy.scale is not model.scale
        assert model_copy[0](torch.eye(3), torch.eye(3)) == model[0](torch.eye(3), torch.eye(3))
    finally:
        dist.destroy_process_group()


def test_exported_head_has_no_custom_operators():
    head, features = nn.CosineHead(5, 3, torch.nn.Parameter(torch.tensor(0.2))), torch.eye(5)
    program = torch.export.export(head, (features,))
    assert "ops.fastowl" not in program.graph_module.code
    torch.testing.assert_close(program.module()(features), head(features))
