"""The zip files of `torch.save`, read without PyTorch."""
