"""The DEPARA paper's equations in captum and SciPy, sharing no code with depara."""

import numpy as np
import torch
from captum.attr import InputXGradient
from scipy.spatial.distance import pdist

MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)


def center_images(images):
    return torch.tensor(images).permute(0, 3, 1, 2).contiguous() / 255 - MEAN


def compute_layer_output(net, layer, inputs, mean=MEAN, std=STD):
    outputs = []
    hook = net.get_submodule(layer).register_forward_hook(
        lambda *call: outputs.append(call[2].clone())
    )
    net((inputs + MEAN - mean) / std)
    hook.remove()
    return outputs[0]


def compute_maps(
    net, layer, images, explain=lambda f, x: InputXGradient(f).attribute(x), **normalisation
):
    def compute_norm(inputs):
        return compute_layer_output(net, layer, inputs, **normalisation).flatten(1).norm(dim=1)

    return explain(compute_norm, center_images(images).requires_grad_()).detach()


def compute_flat_features(net, layer, images, **normalisation):
    with torch.no_grad():
        return (
            compute_layer_output(net, layer, center_images(images), **normalisation)
            .flatten(1)
            .double()
            .numpy()
        )


def compute_edges(features):
    return 1 - pdist(features, "cosine")


def compute_node_term(first, second):
    return torch.cosine_similarity(first.flatten(1), second.flatten(1), eps=1e-30).mean().item()


def apply_u_centering(matrix):
    n = len(matrix)
    matrix = matrix - np.diag(np.diag(matrix))
    result = np.zeros((n, n))
    for i, j in np.ndindex(n, n):
        if i != j:
            rows = (matrix[i].sum() + matrix[j].sum()) / (n - 2)
            result[i, j] = matrix[i, j] - rows + matrix.sum() / ((n - 1) * (n - 2))
    return result


def compute_alignment(first, second):
    first, second = apply_u_centering(first).ravel(), apply_u_centering(second).ravel()
    return first @ second / np.linalg.norm(first) / np.linalg.norm(second)
