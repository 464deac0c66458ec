import torch

from napari_noisyseg.training.antn import ColourAnchor
from napari_noisyseg.training.patches import Batch


def test_prior_excludes_classes_without_votes():
    image = torch.zeros(1, 3, 4, 8)
    image[..., 4:] = 2
    truth = torch.nn.functional.one_hot((image[:, 0] > 1).long(), 2).permute(0, 3, 1, 2).float()
    labels = torch.ones(1, 2, 4, 8, dtype=torch.long)
    labels[:, 1, :2] = 2
    batch = Batch(image, labels, labels[:, 0] * 0, labels[:, 0] > 0, torch.zeros(1))
    anchor = ColourAnchor(2, [0, 1], torch.device("cpu"))
    anchor.update_statistics(batch, truth)
    predicted = anchor.compute_log_prior(batch, torch.zeros(1, 2, 4, 8), is_warmup=False).argmax(1)[0]
    assert torch.equal(predicted[:2], truth[0, 1, :2].long())
    assert not predicted[2:].any()
