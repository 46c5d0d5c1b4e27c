"""Train the quickstart's digit classifier. Needs torch, onnx and scikit-learn.

The data is "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (UCI Machine
Learning Repository), as scikit-learn ships it. Writes model.onnx, and the images that training
never saw to images.npz and their labels to labels.npy.
"""

from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

HERE = Path(__file__).parent

digits = load_digits()
images = (digits.images[:, None] / 16).astype(np.float32)
train_images, test_images, train_labels, test_labels = train_test_split(
    images, digits.target, test_size=360, random_state=0, stratify=digits.target
)

torch.manual_seed(0)
model = nn.Sequential(
    nn.Conv2d(1, 16, 3, padding=1),
    nn.BatchNorm2d(16),
    nn.ReLU(),
    nn.Conv2d(16, 32, 3, padding=1),
    nn.BatchNorm2d(32),
    nn.ReLU(),
    nn.MaxPool2d(2),
    nn.Flatten(),
    nn.Linear(512, 32),
    nn.ReLU(),
    nn.Linear(32, 10),
)
optimizer = torch.optim.Adam(model.parameters(), 1e-3)
x, y = torch.from_numpy(train_images), torch.from_numpy(train_labels)
for _epoch in range(20):
    for batch in torch.randperm(len(x)).split(64):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
        optimizer.step()

model.append(nn.Softmax(1)).eval()
predictions = model(torch.from_numpy(test_images)).argmax(1).numpy()
print(f"accuracy on unseen images: {np.mean(predictions == test_labels):.1%}")
torch.onnx.export(
    model,
    (x[:2],),
    HERE / "model.onnx",
    input_names=["images"],
    output_names=["probabilities"],
    dynamic_axes={"images": {0: "batch"}, "probabilities": {0: "batch"}},
    opset_version=17,
    dynamo=False,
)
np.savez_compressed(HERE / "images.npz", images=test_images)
np.save(HERE / "labels.npy", test_labels.astype(np.uint8))
