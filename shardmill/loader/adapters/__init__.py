"""Adapters for trainers that cannot use a `Loader` as a plain iterable.

So far only transformers needs one. `hf_trainer.py` is its `Trainer` reading from a loader, and
`hf_inputs.py` turns a batch into a model's arguments. Lightning, accelerate and torchdata take the
loader itself, which recognises them through `loader/frameworks.py`.
"""
