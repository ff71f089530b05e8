"""Our GPT, and what can be done with any model: computing its loss, and generating text.

A *model* is any module whose `forward(ids)` returns logits. Ours is in `gpt.py`, with a variant in
`plus.py`, and `config.py` gives its shape. `any_model.py` runs a model of any class, and
`weights.py` saves and loads its tensors.

An *objective*, in `objective.py`, is a model with its loss. For our GPT it takes the fast path in
`fused_loss.py`. It may add a `document_mask.py`, or the `router_loss.py` of a mixture of experts.

`generation.py` samples text, from the logits that `decoder.py` computes with a KV cache.
`device.py` holds what differs between a CPU and a GPU. `hf/` loads and writes models in
transformers' format. It imports the modules here, and none of them imports it.

Comments give shapes in these letters: B rows, T tokens, C channels, H heads, D a head's size, and
V the vocabulary's size.
"""
