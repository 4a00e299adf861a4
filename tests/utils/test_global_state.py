"""Tests that library calls do not change process-wide state."""

import pytest
from support import run_python

PROGRAM = """
import ctypes, gc, logging, os, random, signal, sys, warnings
import numpy, torch, lightning, timm, matplotlib.figure, scipy.special, jsonargparse, torch._dynamo

class MallocInfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in "a b c mapped e f g h i j".split()]

def uses_mmap_for_large_blocks():
    info = ctypes.CDLL(None).mallinfo2
    info.restype = MallocInfo
    before, block = info().mapped, torch.empty(2**30, dtype=torch.uint8)
    return info().mapped > before

def get_state():
    loggers = ("", "lightning", "lightning.pytorch", "lightning.fabric", "torch.onnx")
    return dict(
        python=random.getstate(), numpy=repr(numpy.random.get_state()),
        torch=torch.get_rng_state().tolist(), filters=list(warnings.filters),
        loggers=[(log.level, log.handlers[:]) for log in map(logging.getLogger, loggers)],
        environment=dict(os.environ), allocator=sys.platform != "linux" or uses_mmap_for_large_blocks(),
        signals=[signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        flags=(torch.are_deterministic_algorithms_enabled(), torch.get_num_threads()),
        trainers=sum(type(instance) is lightning.Trainer for instance in gc.get_objects()),
    )

def print_changes(call):
    current = get_state()
    print(call, [name for name in current if current[name] != before[name]])

data, out = sys.argv[1:]
gc.disable()
before = get_state()
import zoo, zoo.models
[getattr(zoo, name) for name in zoo.__all__]
print_changes("import")
model = zoo.finetune(data, out=out, epochs=1, image_size=32, mixup=0.2, randaugment="rand-m5",
                     device="cpu", overrides={"trainer.deterministic": True})
print_changes("finetune")
zoo.evaluate(data, model, report=out + "/scores.html")
print_changes("evaluate")
zoo.export(model, out + "/model.onnx")
print_changes("export")
"""


def test_public_functions_preserve_global_state(shapes_directory, tmp_path):
    for module in ("onnx", "onnxscript", "onnxruntime"):
        pytest.importorskip(module)
    lines = run_python("-c", PROGRAM, shapes_directory, tmp_path).stdout.splitlines()
    assert lines == ["import []", "finetune []", "evaluate []", "export []"]
