"""The plain recipe: what a reader of the papers writes.

Eager timm, one exam per call, and every slice decoded and augmented through PIL and torchvision in every epoch. It is
given the departures without which the knee model does not learn, so both sides compute the same function.
"""

import time

import numpy as np
import timm
import torch
from PIL import Image
from torch import nn
from torchvision import transforms

import mskmri
from mskmri.files import read_csv
from mskmri.networks.backbones import centre_classifier
from mskmri.training.findings import auc_of


class Exams(torch.utils.data.Dataset):
    def __init__(self, table, split, network):
        self.folder, self.rows = table.parent, [row for row in read_csv(table) if row["split"] == split]
        config = network.backbone.pretrained_cfg
        augment = [
            transforms.RandomAffine(15, (0.1, 0.1), (0.9, 1.1), interpolation=Image.BILINEAR),
            transforms.RandomHorizontalFlip(),
            transforms.ColorJitter(0.1, 0.1),
        ]
        resize = transforms.Resize((network.size, network.size), Image.BICUBIC)
        finish = [transforms.ToTensor(), transforms.Normalize(config["mean"], config["std"])]
        self.transform = transforms.Compose([resize, *(augment if split == "train" else []), *finish])

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        path = self.folder / self.rows[index]["image"]
        slices = map(Image.open, sorted(path.iterdir())) if path.is_dir() else map(Image.fromarray, np.load(path))
        return torch.stack([self.transform(image.convert("RGB")) for image in slices]), int(self.rows[index]["label"])


class Knee(nn.Module):
    update_size = 1

    def __init__(self, classes, size=320, pretrained=True):
        super().__init__()
        self.backbone, self.size = timm.create_model("resnet18.tv_in1k", pretrained=pretrained), size
        centre_classifier(self.backbone)
        self.attention, self.head = mskmri.TDistributionSliceAttention(), mskmri.MaxPoolHead(1000, classes)

    def forward(self, slices):
        self.backbone.eval()
        return self.head(self.backbone.forward_head(self.attention(self.backbone.forward_features(slices)))[None])

    def recipe(self, counts, rate=1e-5, **options):
        return mskmri.PenaltyWeightLoss(class_counts=counts), torch.optim.Adam(self.parameters(), rate, **options)


class Shoulder(nn.Module):
    update_size = 16

    def __init__(self, classes, size=224, pretrained=True):
        super().__init__()
        self.backbone = timm.create_model("vit_base_patch16_224", pretrained=pretrained, num_classes=0, img_size=size)
        self.head, self.size = mskmri.MILMeanPoolHead(768, classes), size

    def forward(self, slices):
        return self.head(self.backbone(slices)[None])

    def recipe(self, counts, rate=5e-5, **options):
        groups = [{"params": self.backbone.parameters(), "lr": rate / 10}, {"params": self.head.parameters()}]
        return mskmri.WeightedCrossEntropyLoss(counts), torch.optim.AdamW(groups, rate, weight_decay=0.05, **options)


NETWORKS = {"knee": Knee, "shoulder": Shoulder}


def train(network, table, epochs, device="cpu", **options):
    """Yields each epoch's seconds and validation AUC."""
    torch.manual_seed(42)
    sets = [Exams(table, split, network) for split in ("train", "val")]
    workers, on_gpu = min(8, torch.get_num_threads()), device != "cpu"
    loaders = [torch.utils.data.DataLoader(s, None, s is sets[0], num_workers=workers, pin_memory=on_gpu) for s in sets]
    loss, optimizer = network.to(device).recipe(np.bincount([int(row["label"]) for row in sets[0].rows]), **options)
    scaler = torch.amp.GradScaler(enabled=on_gpu)
    for _ in range(epochs):
        began = time.perf_counter()
        network.train()
        for count, (slices, label) in enumerate(loaders[0], 1):
            with torch.autocast("cuda", enabled=on_gpu):
                value = loss.to(device)(network(slices.to(device)), torch.tensor([label], device=device))
            scaler.scale(value / network.update_size).backward()
            if count % network.update_size == 0 or count == len(sets[0]):
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
        network.eval()
        with torch.no_grad(), torch.autocast("cuda", enabled=on_gpu):
            logits, labels = zip(*((network(x.to(device)).float().cpu(), y) for x, y in loaders[1]), strict=True)
        yield time.perf_counter() - began, auc_of(torch.cat(logits), torch.tensor(labels))
