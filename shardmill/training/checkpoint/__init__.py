"""A run's folder, and the checkpoints in it.

    RUN/checkpoints/step-000100/
        model.safetensors       the weights, by parameter name
        optimizer.safetensors   the optimizers' moments, as PARAMETER:BUFFER
        curriculum.safetensors  only with --curriculum lfr
        state.json              all else: `state.py` lists it, field by field
        checksums.json          of the files above
    RUN/tokenizer/              a copy of the data's tokenizer
    RUN/settings.toml           the resolved settings, with which --config repeats the run
    RUN/metrics.jsonl           losses and scores
    RUN/places.jsonl            the loader's states, from which `shardmill trace` replays steps

`reading.py` finds and reads checkpoints, and `writing.py` writes them. `state_json.py` converts the
state, and upgrades that of earlier formats. `run_folder.py` and `logs.py` keep the other files.
`init_weights.py` and `lineage.py` open a trained model, to fine-tune or to use. Nothing is pickled.
"""
