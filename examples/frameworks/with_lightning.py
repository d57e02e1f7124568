"""Lightning on an MLP: torchrun with_lightning.py ddp|fsdp"""

import os
import sys

import lightning
import torch
from torch import nn

WIDTH = 1024


class Mlp(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4)))

    def training_step(self, batch):
        loss = self.layers(batch[0]).square().mean()
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("validation_loss", self.layers(batch[0]).square().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


devices = int(os.environ["LOCAL_WORLD_SIZE"])
nodes = int(os.environ["WORLD_SIZE"]) // devices
trainer = lightning.Trainer(
    strategy=sys.argv[1], devices=devices, num_nodes=nodes, precision="bf16-mixed", max_epochs=1
)
samples = torch.utils.data.TensorDataset(torch.randn(65_536, WIDTH))
trainer.fit(Mlp(), *(torch.utils.data.DataLoader(samples, batch_size=64, num_workers=2) for _ in range(2)))
