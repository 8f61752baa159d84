"""usage: hvrun -np 2 python train_torch.py"""

import fashion_mnist as data
import numpy as np
import torch
from torch import nn

import hvcore.torch as hvd

options = data.parse_options()
hvd.init()
torch.set_num_threads(1)
torch.manual_seed(hvd.rank())

share = data.share_of(options.samples, hvd.rank(), hvd.size())
images, labels = (torch.from_numpy(each[share]) for each in data.load(options.data, "train"))
test_images, test_labels = map(torch.from_numpy, data.load(options.data, "t10k"))

model = nn.Sequential(nn.Linear(784, 128), nn.Tanh(), nn.Linear(128, 10))
sgd = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
optimizer = hvd.DistributedOptimizer(sgd, named_parameters=model.named_parameters())
hvd.broadcast_parameters(model.state_dict(), root_rank=0)

own_batch = data.BATCH // hvd.size()
for epoch in range(options.epochs):
    for x, y in zip(images.split(own_batch), labels.split(own_batch), strict=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    if hvd.rank() == 0:
        accuracy = (model(test_images).argmax(1) == test_labels).float().mean()
        print(f"epoch {epoch + 1}: test accuracy {accuracy:.1%}")

if options.save and hvd.rank() == 0:
    np.save(options.save, nn.utils.parameters_to_vector(model.parameters()).detach().numpy())
