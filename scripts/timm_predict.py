"""The peer of `zoo predict`: timm's ResNet-50 over a directory, in eager float32."""

import sys

import timm
import torch
from timm.data import ImageDataset, create_transform, resolve_model_data_config
from torch.utils.data import DataLoader

if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    net = timm.create_model("resnet50.a1_in1k", pretrained=True).eval().to(device)
    images = ImageDataset(sys.argv[1], transform=create_transform(**resolve_model_data_config(net)))
    with torch.inference_mode():
        for batch, _ in DataLoader(images, batch_size=32):
            print(net(batch.to(device)).softmax(1).topk(5).indices.tolist())
