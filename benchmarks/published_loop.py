"""A discovery session in the style of the papers' own code, in plain PyTorch and timm.

Each step decodes two fresh views of each image, and runs the whole backbone on them three times:
for the heads, for the features to distil, and through the previous session's model.
"""

import copy
import os

import timm
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.cluster import KMeans
from torch import nn
from torchvision import transforms

from fastowl.ops import reference

_STUDENT_TEMPERATURE = 0.1


class ViewDataset(torch.utils.data.Dataset):
    def __init__(self, files, crop, view_count):
        self.files, self.view_count = files, view_count
        resize = transforms.Resize(256, transforms.InterpolationMode.BICUBIC)
        normalize = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
        self.transform = transforms.Compose([resize, *crop, transforms.ToTensor(), normalize])

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        image = Image.open(self.files[index]).convert("RGB")
        return [self.transform(image) for _ in range(self.view_count)]


def create_loader(files, batch_size, *, training):
    crop = [transforms.CenterCrop(224)]
    if training:
        crop = [transforms.RandomCrop(224), transforms.RandomHorizontalFlip()]
    has_gpu = torch.cuda.is_available()
    return torch.utils.data.DataLoader(
        ViewDataset(files, crop, 1 + training),
        batch_size,
        shuffle=training,
        drop_last=training,
        num_workers=os.cpu_count() * has_gpu,
        pin_memory=has_gpu,
        persistent_workers=has_gpu and training,
    )


@torch.no_grad()
def embed_files(backbone, files, batch_size, device):
    loader = create_loader(files, batch_size, training=False)
    return torch.cat([backbone(x.to(device, non_blocking=True)).float() for (x,) in loader])


def expand_head(features, prototypes, new_classes):
    """Compute DMCL's equation 4."""
    normalized = F.normalize(features).cpu().numpy()
    clusters = KMeans(min(len(normalized), len(prototypes) + new_classes), random_state=0).fit(
        normalized
    )
    centroids = F.normalize(torch.from_numpy(clusters.cluster_centers_).to(prototypes))
    similarities = (centroids @ F.normalize(prototypes).T).amax(1)
    return centroids[similarities.argsort()[:new_classes]]


def discover_classes(
    previous_model, prototypes, files, new_classes, *, epochs, batch_size, autocast
):
    """Return the fine-tuned backbone and all the prototypes."""
    device, feature_dim = prototypes.device, prototypes.shape[1]
    precision = torch.autocast(device.type, torch.bfloat16, enabled=autocast)
    with precision:
        features = embed_files(previous_model, files, batch_size, device)
    head = nn.Parameter(torch.cat([prototypes, expand_head(features, prototypes, new_classes)]))
    backbone = copy.deepcopy(previous_model).requires_grad_(False)
    last_block = backbone.blocks[-1].requires_grad_(True)
    projector = nn.Sequential(
        nn.Linear(feature_dim, 2048),
        nn.GELU(),
        nn.Linear(2048, 2048),
        nn.GELU(),
        nn.Linear(2048, 256),
    ).to(device)
    parameters = [*last_block.parameters(), *projector.parameters(), head]
    optimizer = torch.optim.SGD(parameters, 0.1, momentum=0.9, weight_decay=5e-5)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs, 1e-4)
    loader = create_loader(files, batch_size, training=True)
    for teacher_temperature in torch.linspace(0.07, 0.04, epochs).tolist():
        for views in loader:
            images = torch.cat(views).to(device, non_blocking=True)
            with precision:
                features = backbone(images)
                consistency_loss, mean_probabilities = reference.self_distillation(
                    *features.chunk(2), head, _STUDENT_TEMPERATURE, teacher_temperature
                )
                contrastive_loss = reference.info_nce(*projector(features).chunk(2), 1.0)
                with torch.no_grad():
                    old_features = previous_model(images)
                distillation_loss = reference.feature_distillation(backbone(images), old_features)
                loss = (
                    consistency_loss
                    + (mean_probabilities * mean_probabilities.log()).sum()
                    + contrastive_loss
                    + distillation_loss
                )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        schedule.step()
    return backbone, head


def build_fast_embedder(model, files, batch_size=256):
    """Return a function that embeds `files` with timm at its fastest on a GPU.

    The model is compiled in bfloat16. Persistent workers on all cores decode, resize and crop, and
    the GPU normalizes.
    """
    config = timm.data.resolve_model_data_config(model)
    dataset = ViewDataset(files, [], 1)
    dataset.transform = timm.data.create_transform(**config, use_prefetcher=True)
    loader = torch.utils.data.DataLoader(
        dataset, batch_size, num_workers=os.cpu_count(), pin_memory=True, persistent_workers=True
    )
    model = copy.deepcopy(model).bfloat16()
    mean, std = (255 * torch.tensor(config[key]).view(3, 1, 1).cuda() for key in ("mean", "std"))
    embed_batch = torch.compile(
        lambda x: model(((x - mean) / std).bfloat16()).float(), dynamic=False
    )

    @torch.no_grad()
    def embed_all():
        return torch.cat([embed_batch(pixels.cuda(non_blocking=True)) for (pixels,) in loader])

    return embed_all
