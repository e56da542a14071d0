"""What the examples share: scikit-learn's 8x8 digits, and a LightningModule around any network."""

import lightning as L
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset


def loader(shape=(64,), batch_size=32, rows=slice(1600)):
    pixels, labels = load_digits(return_X_y=True)
    x = torch.tensor(pixels, dtype=torch.float32).view(-1, *shape) / 16
    data = TensorDataset(x[rows], torch.tensor(labels)[rows])
    return DataLoader(data, batch_size, shuffle=True)


class Classifier(L.LightningModule):
    def __init__(self, net, optimizer=torch.optim.Adam, lr=3e-3):
        super().__init__()
        self.net, self.optimizer, self.lr = net, optimizer, lr

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return self.optimizer(self.parameters(), lr=self.lr)


def trainer(watch, **settings):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    defaults = {"max_epochs": 2, "accelerator": "cpu", "enable_checkpointing": False, **quiet}
    return L.Trainer(callbacks=[watch], **defaults | settings)
