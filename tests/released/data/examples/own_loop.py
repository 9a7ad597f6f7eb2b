"""Your own training loop. Three lines are peerfl's.

torchrun --nproc_per_node 4 examples/own_loop.py --attack gaussian --byzantine 0.25
"""

import argparse
import os

import torch
from own_model import data, model
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import peerfl

parser = argparse.ArgumentParser()
parser.add_argument("--attack", default="none")
parser.add_argument("--byzantine", default=0.0, type=float)
parser.add_argument("--out")
options = vars(parser.parse_args())

torch.manual_seed(0)  # every node starts from the same weights
net = model()
train, test = data(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
optimizer = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)

with peerfl.Peer(net, rounds=10, **options) as peer:  # 1
    for _ in peer.rounds():  # 2
        for images, labels in DataLoader(train, batch_size=32, shuffle=True):
            optimizer.zero_grad()
            cross_entropy(net(images), labels).backward()
            optimizer.step()
        scheduler.step()
        record = peer.mix()  # 3

images, labels = test.tensors
accuracy = (net.eval()(images).argmax(dim=1) == labels).float().mean()
print(f"node {peer.rank}: accuracy {accuracy:.3f}, last mixed with {record['mixed']}\n", end="")
