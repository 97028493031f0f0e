"""Decoders as torch's exporter really writes them give torch's logits in a session."""

from collections import Counter

import numpy as np
import pytest

import opdock as od
import opdock.onnx
from support import assert_close
from support.decoders import VOCABULARY, step

CONFIGS = {
    "LlamaConfig": {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    },
    "GPT2Config": {"n_embd": 32, "n_head": 2},
}


@pytest.mark.extras
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", CONFIGS)
def test_a_padded_batch_gives_torchs_logits(family, tmp_path):
    import torch
    import transformers
    from export_decoder import export

    torch.manual_seed(0)
    config = getattr(transformers, family)(vocab_size=VOCABULARY, num_hidden_layers=2, **CONFIGS[family])
    reference = transformers.AutoModelForCausalLM.from_config(config).eval()
    export(reference, path := tmp_path / "model.onnx")
    counts, padding = [6, 1, 1, 20, 1], [0, 4, 2]
    whole = {name: torch.from_numpy(x) for name, x in step(0, sum(counts), 3, padding).items()}
    wanted = reference(**whole).logits.detach().numpy()
    for backend in ("cpu_ref", "numba_fast"):
        with od.open(backend, fallback="error") as device:
            session, logits = opdock.onnx.load(path, device).session(capacity=32), []
            for new in counts:
                with device.profile() as profile:
                    logits.append(session.run(step(session.length, new, 3, padding))["logits"])
            for row, first in enumerate(padding):
                assert_close(np.concatenate(logits, 1)[row, first:], wanted[row, first:], 2e-5)
            ran = Counter(record.name for record in profile.records)
            assert (ran["Attention"], ran["Softmax"], ran["Transpose"]) == (2, 0, 0)
