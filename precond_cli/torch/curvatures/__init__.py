"""`curvature`: the Hessian of a PyTorch loss, and the verdict on it. Start at `measure.py`."""
