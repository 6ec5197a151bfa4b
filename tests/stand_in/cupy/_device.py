"""The order in which a device does things: queued uploads, waits, and recorded graphs."""

import threading
import weakref

import numpy as np


class CUDARuntimeError(RuntimeError):
    pass


class _Thread(threading.local):
    graph = None  # The one that is being recorded.
    has_handle = False


this_thread = _Thread()
_pinned = weakref.WeakValueDictionary()
_uploads = []
_uploading = threading.Lock()


class Graph:
    launches = 0

    def __init__(self):
        self.steps = []

    def launch(self, stream=None):
        Graph.launches += 1
        finish_uploads()
        with np.errstate(all="ignore"):
            for step in self.steps:
                step()


def record(step):
    if this_thread.graph:
        this_thread.graph.steps.append(step)


def launch(kernel):
    finish_uploads()
    record(kernel)
    with np.errstate(all="ignore"):
        kernel()


def refuse_while_recording(what):
    if this_thread.graph:
        raise CUDARuntimeError(f"cudaErrorStreamCaptureUnsupported: {what}")


def wait():
    refuse_while_recording("a wait for the device")
    finish_uploads()


def empty_pinned(shape, dtype=float):
    array = np.empty(shape, dtype)
    _pinned[id(array)] = array
    return array


def upload(target, source):
    refuse_while_recording("a copy from the host")
    finish_uploads()
    if id(source if source.base is None else source.base) in _pinned:
        _uploads.append((target, source))
    else:
        target[...] = source


def finish_uploads():
    with _uploading:
        while _uploads:
            np.copyto(*_uploads.pop(0))
