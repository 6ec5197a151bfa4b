from cupy._device import empty_pinned

__all__ = ["empty_pinned"]
