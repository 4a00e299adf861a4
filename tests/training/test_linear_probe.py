"""The closed-form leave-one-out ridge regression behind automatic augmentation."""

import torch
from support import make_random_tensor

from zoo.training.linear_probe import predict_leave_one_out


def test_leave_one_out_predictions_match_explicit_refits():
    features, targets, queries = (
        make_random_tensor(*shape, seed=shape[0]).double() for shape in ((8, 5), (16,), (3, 5))
    )
    targets, ridge = targets.view(8, 2), 0.25
    expected = []
    for index, query in enumerate(queries):
        x, y = (tensor[torch.arange(8) != index] for tensor in (features, targets))
        expected.append(query @ torch.linalg.solve(x.T @ x + ridge * torch.eye(5), x.T @ y))
    actual = predict_leave_one_out(features @ features.T, targets, ridge, queries @ features.T)
    torch.testing.assert_close(actual, torch.stack(expected))
