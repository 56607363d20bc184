"""Published models with their real weights, which are downloaded by name."""

import time

import pytest
import torch
import transformers

import amptutor as flow
from tests.pytorch.importing.comparing import Inference, assert_close

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Under torch.autocast")]
QUESTION = "What is the capital of France?"


def text_model(kind, name, **targets):
    tokens = transformers.AutoTokenizer.from_pretrained(name)(
        QUESTION, return_tensors="pt", return_token_type_ids=False, **targets
    )
    return kind.from_pretrained(name, dtype=torch.float32).eval(), dict(tokens)


def t5(name="google-t5/t5-small"):
    model, inputs = text_model(transformers.AutoModelForSeq2SeqLM, name, text_target="Paris")
    return model, inputs | {"use_cache": False}


def distilgpt2():
    model, inputs = text_model(transformers.AutoModelForCausalLM, "distilbert/distilgpt2")
    return model, inputs | {"use_cache": False}


def distilbert():
    return text_model(transformers.AutoModelForMaskedLM, "distilbert/distilbert-base-uncased")


def resnet50():
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    smooth = torch.nn.functional.interpolate(torch.randn(1, 3, 14, 14), size=224, mode="bicubic")
    return model.eval(), {"pixel_values": smooth}


@pytest.mark.parametrize("load", [resnet50, distilgpt2, distilbert, t5])
def test_healthy_models_come_out_healthy(load, device):
    model, inputs = load()
    graph = Inference(flow.from_torch(model, example_kwargs=inputs).to(device))
    report = flow.diagnose(graph, **inputs)
    assert report.verdict == "healthy", report
    assert any(tensor.dtype is flow.float16 for tensor in report.tensors)


def test_flan_t5_is_diagnosed_and_cured_in_under_a_minute(device):
    model, inputs = t5(name="google/flan-t5-small")
    start = time.process_time()  # Not the wall clock, which other tests' load would stretch.
    graph = Inference(flow.from_torch(model, example_kwargs=inputs).to(device))
    report = flow.diagnose(graph, **inputs)
    graph.config.enable_amp(True, dtype=flow.float16, policy=report.fix.policy)
    fixed = graph(**inputs)["logits"]
    assert time.process_time() - start < 60

    layers = [f"model.encoder.block.{block}.layer.1.DenseReluDense.wo" for block in (6, 7)]
    assert (report.verdict, report.culprit.module) == ("forward_overflow", layers[0])
    assert report.culprit.source.code == "hidden_states = self.wo(hidden_states)"
    assert [op.module for op in report.fix.needed] == layers
    peaks = {tensor.name: tensor.max_abs for tensor in report.tensors}
    assert [peaks[op.name] for op in report.fix.needed] == pytest.approx(
        [190_782, 83_780], rel=1e-4
    )

    with torch.no_grad():
        expected = model(**inputs).logits
        assert_close(fixed.float(), expected, tolerance=1e-2)
        with torch.autocast("cpu", dtype=torch.float16):
            assert model(**inputs).logits.isnan().all()
            exec(report.fix.other_code["PyTorch"], {"model": model})
            in_pytorch = model(**inputs).logits
    assert (in_pytorch - expected).norm() < 5e-3 * expected.norm()
